"""The protocol over HTTP, with Triton's binary tensors."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import msgspec

from ingot._errors import InputError, UnsupportedError
from ingot.serve import _json
from ingot.serve._http import Exchange
from ingot.serve._kserve import metadata, tensors
from ingot.serve._kserve.program import refuse_shared_memory
from ingot.serve._kserve.tensors import Array
from ingot.serve._models import Models

_HEADER_LENGTH = b"inference-header-content-length"
_MODEL = "/v2/models/(.+?)(?:/versions/([^/]+))?"


class _Input(msgspec.Struct):
    name: str
    shape: list[int]
    datatype: str
    parameters: dict[str, Any] | None = None
    data: Any = None


class _Output(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Request(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


_DECODER = msgspec.json.Decoder(_Request)


def _read(body: bytes, offset: int) -> tuple[_Request, dict[str, Array]]:
    """The binary tensors follow each other from `offset`."""
    request, inputs = _json.decode(body[:offset], _DECODER), {}
    for each in request.inputs:
        name, parameters = each.name, each.parameters or {}
        if name in inputs:
            raise InputError(f"input '{name}' is given twice")
        refuse_shared_memory(parameters)
        dtype = tensors.checked_dtype(name, each.datatype, each.shape)
        size = parameters.get("binary_data_size")
        if (size is None) == (each.data is None):
            raise InputError(f"input '{name}' needs either data or the parameter binary_data_size")
        if size is None:
            inputs[name] = tensors.shaped(name, _json.to_array(name, each.data, dtype), each.shape)
            each.data = None
        elif type(size) is int and 0 <= size <= len(body) - offset:
            # The slice is a copy, which aligns the elements.
            inputs[name] = tensors.from_bytes(name, dtype, each.shape, body[offset : offset + size])
            offset += size
        else:
            raise InputError(
                f"input '{name}' has binary_data_size {size}, but {len(body) - offset} bytes are left"
            )
    if offset != len(body):
        raise InputError(f"the body has {len(body) - offset} bytes that belong to no input")
    return request, inputs


async def _infer(models: Models, exchange: Exchange, name: str, version: str | None) -> None:
    served = models.program(name, version)
    with served.meter.request():
        body = await exchange.read()
        length = exchange.headers.get(_HEADER_LENGTH)
        if length is not None and not (
            length.isdigit() and len(length) < 20 and 0 < int(length) <= len(body)
        ):
            raise InputError(
                f"Inference-Header-Content-Length must be from 1 to the body's {len(body)} bytes"
            )
        offset = len(body) if length is None else int(length)
        request, inputs = await _json.apart(offset, _read, body, offset)
        parameters = request.parameters or {}
        wanted = {each.name: each.parameters or {} for each in request.outputs or ()}
        results = await served.infer(inputs, wanted, parameters)

        outputs, buffers = [], []
        is_binary = parameters.get("binary_data_output", False)
        for key, array in results.items():
            output: dict[str, Any] = {
                "name": key,
                "datatype": tensors.datatype_of(array.dtype),
                "shape": array.shape,
            }
            if wanted[key].get("binary_data", is_binary) if wanted else is_binary:
                buffers.append(tensors.to_bytes(array))
                output["parameters"] = {"binary_data_size": len(buffers[-1])}
            else:
                output["data"] = await _json.apart(array.nbytes, _json.encode_array, array.reshape(-1))
            outputs.append(output)
        answer: dict[str, Any] = {"model_name": name, "model_version": served.version, "outputs": outputs}
        if request.id is not None:
            answer["id"] = msgspec.Raw(_json.encode(request.id))  # msgspec writes no lone surrogate.
        head = msgspec.json.encode(answer)
        if buffers:
            headers = [(_HEADER_LENGTH, b"%d" % len(head))]
            await exchange.respond([head, *buffers], b"application/octet-stream", 200, headers)
        else:
            await exchange.respond([head], b"application/json")


def _answering(answer: Callable[..., object]) -> Callable[..., Awaitable[None]]:
    async def handle(models: Models, exchange: Exchange, *groups: str | None) -> None:
        await exchange.respond_with_json(answer(models, *groups))

    return handle


async def _ready(models: Models, exchange: Exchange) -> None:
    status = HTTPStatus.OK if models.is_ready else HTTPStatus.SERVICE_UNAVAILABLE
    await exchange.respond_with_json({"ready": models.is_ready}, status)


async def _model_ready(models: Models, exchange: Exchange, name: str, version: str | None) -> None:
    is_ready = models.has_ready(name, version)
    status = (
        HTTPStatus.OK
        if is_ready
        else HTTPStatus.NOT_FOUND
        if models.is_ready
        else HTTPStatus.SERVICE_UNAVAILABLE
    )
    await exchange.respond_with_json({"name": name, "ready": is_ready}, status)


def _refuse_loading(models: Models) -> None:
    raise UnsupportedError("models are loaded when the server starts, and never for a client")


def _refuse_registering(models: Models) -> None:
    refuse_shared_memory({"shared_memory_region": None})


ROUTES: list[tuple[str, str, Callable[..., Awaitable[None]]]] = [
    ("POST", f"{_MODEL}/infer", _infer),
    ("GET", "/v2/health/live", _answering(lambda _: {"live": True})),
    ("GET", "/v2/health/ready", _ready),
    ("GET", "/v2/?", _answering(lambda _: metadata.server())),
    ("GET", "/v2/models/stats", _answering(lambda models: metadata.statistics(models, None, None))),
    ("GET", f"{_MODEL}/ready", _model_ready),
    ("GET", f"{_MODEL}/config", _answering(metadata.config)),
    ("GET", f"{_MODEL}/stats", _answering(metadata.statistics)),
    ("GET", _MODEL, _answering(metadata.model)),
    ("POST", "/v2/repository/index", _answering(metadata.index)),
    ("POST", "/v2/repository/models/.+/(?:un)?load", _answering(_refuse_loading)),
    # Clients clear the regions before they start, whether they use any or not.
    ("GET", "/v2/(?:system|cuda)sharedmemory/status", _answering(lambda _: [])),
    ("POST", "/v2/(?:system|cuda)sharedmemory/unregister", _answering(lambda _: {})),
    ("POST", "/v2/(?:system|cuda)sharedmemory/region/.+/register", _answering(_refuse_registering)),
]
