"""The benchmark's results as text."""

import statistics
from typing import Any

Result = dict[str, Any]

COLUMNS = {
    "workload": 13,
    "ingot ms": 9,
    "error": 8,
    "peer ms": 9,
    "its error": 9,
    "speed-up": 8,
    "eager ms": 9,
    "cold s": 7,
    "warm s": 7,
    "host MB": 8,
    "libs MB": 8,
    "warm MB": 8,
    "weights MB": 10,
    "scratch MB": 10,
    "/ live": 6,
}
LEGEND = """\
error: |out - expected| / |expected| against PyTorch in fp32. speed-up: the peer's time over Ingot's.
cold, warm: compiling and the first run, with an empty and a filled cache. host: how far the peak of
resident memory rose meanwhile; libs: the part of that which maps libraries; warm: the rise with a filled
cache, where NVRTC does not run. / live: scratch over the largest set of tensors alive at once."""


def line(cells: list[str]) -> str:
    (first, first_width), *rest = zip(cells, COLUMNS.values(), strict=True)
    return " ".join([first.ljust(first_width), *(cell.rjust(width) for cell, width in rest)])


def heading(options: dict[str, Any], peer: str) -> str:
    settings = ", ".join(f"{name} {value}" for name, value in options.items() if value is not None)
    return f"\n{settings}; peer: {peer}\n{line(list(COLUMNS))}"


def speedup(result: Result) -> float | None:
    peer = result.get("peers", {}).get(result["peer"], {})
    return peer["ms"] / result["ms"] if "ms" in peer and "ms" in result else None


def row(result: Result) -> str:
    if "ms" not in result:
        return f"{result['workload']} FAILED: {result['failure']}"

    def cell(value: float | None, style: str, unit: float = 1) -> str:
        return "-" if value is None else format(value / unit, style)

    peer, stats = result["peers"].get(result["peer"], {}), result["stats"]
    scratch, live = stats.get("scratch_bytes"), stats.get("live_bytes")
    cells = [
        result["workload"],
        cell(result["ms"], ".3f"),
        cell(result["error"], ".1e"),
        cell(peer.get("ms"), ".3f"),
        cell(peer.get("error"), ".1e"),
        cell(speedup(result), ".2f"),
        cell(result["peers"].get("eager", {}).get("ms"), ".3f"),
        cell(result["compile_s"], ".2f"),
        cell(result.get("warm_compile_s"), ".2f"),
        cell(result["host_peak_bytes"], ".0f", 1e6),
        cell(result["host_library_bytes"], ".0f", 1e6),
        cell(result.get("warm_host_peak_bytes"), ".0f", 1e6),
        cell(result["weight_bytes"], ".0f", 1e6),
        cell(scratch, ".1f", 1e6),
        cell(scratch / live if live else None, ".2f"),
    ]
    return line(cells) + (f"\n  FAILED: {result['failure']}" if "failure" in result else "")


def summary(results: list[Result]) -> str:
    ratios = [ratio for result in results if "failure" not in result and (ratio := speedup(result))]
    if not ratios:
        return "no peer's time to compare with: --peers measures them here"
    return (
        f"geometric mean speed-up {statistics.geometric_mean(ratios):.3f}, least {min(ratios):.2f}, "
        f"over {len(ratios)} of {len(results)} workloads"
    )


def steps(result: Result) -> str:
    total = sum(step["milliseconds"] for step in result["steps"])
    lines = [
        f"\n{result['workload']}: {len(result['steps'])} steps, {total:.3f} ms when each is timed alone",
        f"{'us':>9} {'floor':>7} {'TFLOP/s':>8} {'GB/s':>7}  {'kernel':<40}  nodes",
    ]
    for step in result["steps"]:
        us = 1e3 * step["milliseconds"]
        teraflops, gigabytes = (step["flops"] / us / 1e6, step["bytes"] / us / 1e3) if us else (0, 0)
        figures = f"{us:9.1f} {1e3 * step['floor_milliseconds']:7.1f} {teraflops:8.2f} {gigabytes:7.0f}"
        lines.append(f"{figures}  {step['kernel']:<40}  {step['name'][:80]}")
    return "\n".join(lines)
