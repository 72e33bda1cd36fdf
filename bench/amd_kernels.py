"""Reports on the machine code of AMD's matrix kernels, with no GPU. Every figure is an estimate.

For one iteration of each main loop it counts the instructions, and the cycles that they take of a SIMD's
matrix unit, of its issue slots and of LDS. `share` is the part of the time that the matrix unit could be
busy if all three overlapped and memory kept up. Exits with 1 on a spill, a bank conflict or a narrow read.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import ingot
from code_objects import disassemble, read_code_object
from main_loop import MATRIX, Instruction, Kernel, LdsAccess, lds_accesses

LARGE = """<ir_version: 10, opset_import: ["" : 23]>
large (float16[8192,4096] x, float16[4096,4096] w, float16[64,28,28,256] image, float16[4,16,4096,128] q,
       float16[4,16,4096,128] k, float16[4,16,4096,128] v)
  => (float16 y, float16 features, float16 attended) {
    y = MatMul (x, w)
    planes = Transpose <perm = [0, 3, 1, 2]> (image)
    filtered = Conv <pads = [1, 1, 1, 1]> (planes, filters)
    features = Transpose <perm = [0, 2, 3, 1]> (filtered)
    attended = Attention (q, k, v)
}"""


@dataclass(frozen=True)
class Chip:
    """Of the four SIMDs that a block's waves share: a compute unit, or on RDNA a pair of them."""

    wave_size: int
    registers: int
    """For each lane of a SIMD."""
    lds_bytes: int
    matrix_flops: int
    """In float16, for each cycle of a SIMD."""
    matrix_issue_cycles: int | None
    """How long a matrix instruction keeps vector arithmetic out. None is throughout."""
    banks: int
    wide_read_phases: tuple[int, ...]
    """For each four of 32 lanes, the cycle in which LDS serves their reads of 16 bytes."""


# AMD's guide to Composable Kernel gives gfx942's phases. The others are from published measurements.
CHIPS = {
    "gfx942": Chip(64, 512, 64 << 10, 512, 4, 32, (0, 1, 2, 3, 1, 0, 3, 2)),
    "gfx950": Chip(64, 512, 160 << 10, 1024, 8, 64, (0, 1, 1, 0, 1, 0, 0, 1)),
    "gfx1102": Chip(32, 1024, 128 << 10, 256, None, 32, (0, 1, 2, 3, 1, 0, 3, 2)),
    "gfx1201": Chip(32, 1536, 128 << 10, 512, None, 32, (0, 0, 1, 1, 2, 2, 3, 3)),
}
KINDS = {
    "matrix": MATRIX.pattern,
    "permute": "v_perm_|v_mov_b16|v_pack_",
    "vector": "v_",
    "lds": "ds_",
    "load": "(global|buffer|flat)_load",
    "branch": "s_cbranch",
    "scalar": "",
}


def matrix_cycles(name: str, chip: Chip) -> float:
    shape = re.search(r"(\d+)x(\d+)x(\d+)_?(\w+)", name)
    assert shape, name
    # Bytes go at twice the rate of float16, except on RDNA 3, and in gfx950's older fp8 instructions.
    bytes_speed = 1 if chip.matrix_flops == 256 or (chip.banks == 64 and shape[3] == "32") else 2
    speed = 1 / 8 if shape[4] == "f32" else 1 if "16" in shape[4] else bytes_speed
    return 2 * int(shape[1]) * int(shape[2]) * int(shape[3]) / chip.matrix_flops / speed


def lds_cycles(access: LdsAccess, chip: Chip) -> tuple[int, int]:
    """For the whole block: with its bank conflicts, and without."""
    assert access.addresses is not None
    banks = 32 if access.is_write else chip.banks
    threads = np.arange(len(access.addresses))
    if access.width == 16 and not access.is_write:
        phases = threads // 32 * 4 + np.array(chip.wide_read_phases)[threads % 32 // 4]
    else:
        phases = threads // (4 * banks // max(access.width, 4))
    cycles = 0
    for phase in set(phases):
        words = access.addresses[phases == phase, None] // 4 + np.arange(max(access.width // 4, 1))
        cycles += int(np.bincount(np.unique(words) % banks).max())
    return cycles, len(set(phases))


@dataclass
class Report:
    name: str
    registers: int
    waves: float
    """On a SIMD."""
    mix: Counter[str]
    conflict_cycles: int
    """Of one wave's iteration."""
    matrix_share: float
    faults: list[str]


def matrix_share(loop: list[Instruction], mix: Counter[str], lds: float, waves: float, chip: Chip) -> float:
    """`lds` is the cycles for which one wave's iteration holds LDS."""
    matrix = sum(matrix_cycles(one.name, chip) for one in loop if MATRIX.match(one.name))
    slot = chip.wave_size // 16 if chip.matrix_issue_cycles else 1
    slow = sum(bool(re.match("v_(exp|log|rcp|rsq|sqrt)_", one.name)) for one in loop)
    vector = slot * (mix["vector"] + mix["permute"] + 3 * slow)
    vector += round(mix["matrix"] * chip.matrix_issue_cycles if chip.matrix_issue_cycles else matrix)
    # RDNA has an LDS for each two SIMDs.
    simds = 4 if chip.matrix_issue_cycles else 2
    return matrix / max(matrix, vector, simds * lds, slot * len(loop) / waves)


def report_on(file: Path, chip: Chip) -> Report:
    code = read_code_object(file)
    launch = json.loads(file.with_suffix(".json").read_text())
    block_waves = launch["threads"] // chip.wave_size
    by_registers = min(chip.registers // (-(-code.registers // 8) * 8), 512 // chip.wave_size)
    waves = min(4 * by_registers // block_waves, chip.lds_bytes // launch["shared_bytes"]) * block_waves / 4

    way, loop = Kernel(disassemble(file)).main_loop()
    mix = Counter(next(kind for kind, names in KINDS.items() if re.match(names, one.name)) for one in loop)
    accesses = lds_accesses(way, loop, launch["threads"], chip.wave_size)
    known = [lds_cycles(access, chip) for access in accesses if access.addresses is not None]
    conflicts = sum(cycles - least for cycles, least in known) // block_waves
    shuffles = sum("permute" in one.name for one in loop if one.name.startswith("ds_"))
    lds = sum(cycles for cycles, _ in known) / block_waves + shuffles * chip.wave_size / 32
    counts = {
        "LDS addresses that could not be worked out": len(accesses) - len(known),
        "cycles of bank conflicts": conflicts,
        "LDS reads of under 16 bytes": sum(
            one.width < 16 and not (one.is_write or one.transposes) for one in accesses
        ),
    }
    faults = [f"{code.name} has {count} {what}" for what, count in counts.items() if count]
    share = matrix_share(loop, mix, lds, waves, chip)
    return Report(code.name, code.registers, waves, mix, conflicts, share, code.faults() + faults)


def reports_on(folder: Path, chip: str) -> list[Report]:
    """For each kernel of a dump that uses the matrix cores."""
    files = [file for file in sorted(folder.glob("*.hsaco")) if read_code_object(file).matrix_instructions]
    return [report_on(file, CHIPS[chip]) for file in files]


def dump_large_kernels(folder: Path, chip: str) -> None:
    """A GEMM, a convolution and attention in float16, each large enough to fill the chip."""
    model = onnx.parser.parse_model(LARGE)
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(np.ones((256, 256, 3, 3), "float16"), "filters")
    )
    ingot.compile(model, target=f"hip:{chip}", dump=folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chips", nargs="*", default=list(CHIPS), help=", ".join(CHIPS))
    parser.add_argument(
        "--dump", type=Path, help="a folder that `dump=` has filled for one chip, to report on"
    )
    arguments = parser.parse_args()
    if set(arguments.chips) - set(CHIPS) or (arguments.dump and len(arguments.chips) > 1):
        parser.error(f"the chips are {', '.join(CHIPS)}, and --dump takes one")
    print(f"{'chip':<8} {'kernel':<24} registers waves", *(f"{kind:>7}" for kind in KINDS), "conflicts share")
    faults = []
    for chip in arguments.chips:
        with tempfile.TemporaryDirectory() as temporary:
            if not arguments.dump:
                dump_large_kernels(Path(temporary), chip)
            reports = reports_on(arguments.dump or Path(temporary), chip)
        for report in reports:
            print(
                f"{chip:<8} {report.name.removeprefix('ingot_'):<24} {report.registers:9} {report.waves:5g}",
                *(f"{report.mix[kind]:7}" for kind in KINDS),
                f"{report.conflict_cycles:9} {report.matrix_share:5.0%}",
            )
            faults += [f"{chip}: {fault}" for fault in report.faults]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
