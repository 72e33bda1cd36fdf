"""Reads the AMD code objects that `dump=` leaves, with LLVM's tools."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

TOOLS = ("llvm-objdump-22", "llvm-readelf-22")


@dataclass
class CodeObject:
    name: str
    matrix_instructions: set[str]
    registers: int
    spilled_registers: int
    scratch_bytes: int
    is_on_matrix_unit: bool
    """Whether its source asks for the matrix unit."""

    def faults(self) -> list[str]:
        """What is wrong with it, if it is a tiled product or attention."""
        if not self.is_on_matrix_unit and not re.match("ingot_(matmul_|conv_|attention)", self.name):
            return []
        checks = {
            "holds no MFMA or WMMA instruction": self.is_on_matrix_unit and not self.matrix_instructions,
            f"spills {self.spilled_registers} registers": self.spilled_registers > 0,
            f"keeps {self.scratch_bytes} bytes a thread in memory": self.scratch_bytes > 0,
        }
        return [f"{self.name} {fault}" for fault, found in checks.items() if found]


def disassemble(file: Path) -> str:
    return subprocess.check_output([TOOLS[0], "--disassemble", file], text=True)


def read_code_object(file: Path) -> CodeObject:
    code = disassemble(file)
    notes = subprocess.check_output([TOOLS[1], "--notes", file], text=True)
    numbers = {key: int(value) for key, value in re.findall(r"\.(\w+): +(\d+)$", notes, re.MULTILINE)}
    return CodeObject(
        name=file.stem,
        matrix_instructions=set(re.findall(r"\bv_(?:mfma|wmma)_\w+", code)),
        registers=numbers["vgpr_count"],
        spilled_registers=numbers["vgpr_spill_count"] + numbers["sgpr_spill_count"],
        scratch_bytes=numbers["private_segment_fixed_size"],
        is_on_matrix_unit=bool(re.search("AmdMma|amd_gemv", file.with_suffix(".cu").read_text())),
    )


def read_code_objects(folder: Path) -> list[CodeObject]:
    return [read_code_object(file) for file in sorted(folder.glob("*.hsaco"))]
