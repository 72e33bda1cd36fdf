"""The protocol's answers about a server and its models. gRPC's messages have the same fields."""

from collections.abc import Mapping
from typing import Any

import ingot
from ingot.serve._kserve.config import TensorConfig
from ingot.serve._kserve.program import ServedProgram
from ingot.serve._models import Models

Answer = dict[str, Any]

_EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration", "sequence", "statistics"]


def server() -> Answer:
    return {"name": "ingot", "version": ingot.__version__, "extensions": _EXTENSIONS}


def model(models: Models, name: str, version: str | None) -> Answer:
    def describe(tensors: Mapping[str, TensorConfig]) -> list[Answer]:
        return [{"name": key, "datatype": x.datatype, "shape": list(x.shape)} for key, x in tensors.items()]

    served = models.program(name, version)
    return {
        "name": name,
        "versions": [version] if version else list(models.programs[name]),
        "platform": "ingot",
        "inputs": describe(served.inputs),
        "outputs": describe(served.outputs),
    }


def config(models: Models, name: str, version: str | None) -> Answer:
    served = models.program(name, version)

    def describe(key: str, tensor: TensorConfig) -> Answer:
        dims = list(tensor.shape[served.max_batch_size > 0 :])
        return {"name": key, "data_type": f"TYPE_{tensor.datatype}", "dims": dims}

    answer = {
        "name": name,
        "platform": "ingot",
        "backend": "ingot",
        "max_batch_size": served.max_batch_size,
        "input": [
            describe(key, x) | {"format": "FORMAT_NONE", "optional": key in served.optional_inputs}
            for key, x in served.inputs.items()
        ],
        "output": [describe(key, x) for key, x in served.outputs.items()],
    }
    if served.sequences is not None:
        answer["sequence_batching"] = {
            "max_sequence_idle_microseconds": round(served.sequences.timeout * 1e6)
        }
    elif served.joins:
        answer["dynamic_batching"] = {
            "preferred_batch_size": served.config.preferred_batch_sizes,
            "max_queue_delay_microseconds": round(served.max_queue_delay * 1e6),
        }
    return answer


def _duration(count: int = 0, ns: int = 0) -> Answer:
    return {"count": count, "ns": ns}


def _phases(count: int, ns: int) -> Answer:
    """Copies are queued with the kernels, so they count as computing."""
    return {
        "compute_input": _duration(count),
        "compute_infer": _duration(count, ns),
        "compute_output": _duration(count),
    }


def _statistics_of(served: ServedProgram) -> Answer:
    meter, stats = served.meter, served.batcher.stats()
    batches = stats["batches"]
    return {
        "name": served.name,
        "version": served.version,
        "last_inference": round(1000 * meter.last_success),
        "inference_count": sum((rows if served.max_batch_size else 1) * n for rows, n in batches.items()),
        "execution_count": sum(batches.values()),
        "inference_stats": {
            "success": _duration(meter.successes.count, meter.successes.total),
            "fail": _duration(meter.failures.count, meter.failures.total),
            "queue": _duration(meter.waits.count, meter.waits.total),
            **_phases(meter.waits.count, served.compute_ns),
            "cache_hit": _duration(),
            "cache_miss": _duration(),
        },
        "batch_stats": [
            {"batch_size": rows} | _phases(count, stats["nanoseconds"][rows])
            for rows, count in batches.items()
        ],
    }


def statistics(models: Models, name: str | None, version: str | None) -> Answer:
    """Without a name or a version, of all."""
    models.require_loaded()
    if name:
        chosen = models.program(name, version)
        programs = [chosen] if version else list(models.programs[name].values())
    else:
        programs = [served for versions in models.programs.values() for served in versions.values()]
    return {"model_stats": list(map(_statistics_of, programs))}


def index(models: Models) -> list[Answer]:
    models.require_loaded()
    names = [(name, version) for name, versions in models.programs.items() for version in versions]
    names += [(name, "1") for name in models.generators]
    return [{"name": name, "version": version, "state": "READY"} for name, version in names]
