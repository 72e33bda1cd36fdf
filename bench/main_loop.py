"""Finds the main loop in the disassembly of an AMD kernel, and works out the LDS addresses of its threads.

Those addresses depend on the thread's number alone. So the integer instructions on a way from the kernel's
entry through the loop are run for all the threads at once, and any other result counts as unknown.
"""

import functools
import graphlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

Lanes = npt.NDArray[np.int64]
MATRIX = re.compile("v_(mfma|wmma)_")
MEMORY = re.compile("(ds|global|buffer|flat|scratch)_")
LDS_ACCESS = re.compile(r"ds_(read|load|write|store)(2|_2addr)?(st64|_stride64)?_[biu](\d+)")


@dataclass(frozen=True)
class Instruction:
    name: str
    operands: tuple[str, ...]
    modifiers: dict[str, str]
    target: int | None = None
    """The address that it may branch to."""
    second: "Instruction | None" = None
    """The other half of one of RDNA's dual instructions."""

    @property
    def is_direct_load(self) -> bool:
        """Whether it loads straight to LDS."""
        return self.operands[-1:] == ("lds",)


def parse_instruction(words: str, target: int | None) -> Instruction:
    words, _, dual = words.partition("::")
    modifiers = dict(re.findall(r" (\w+):(\S+)", words))
    name, *operands = re.split(r"[,\s]+", re.sub(r" \w+:\S+", "", words).strip())
    name = re.sub("_e32$|_e64$|(?<=^v)_dual", "", name)
    return Instruction(
        name, tuple(operands), modifiers, target, parse_instruction(dual, None) if dual else None
    )


class Kernel:
    """Basic blocks, each named by its offset."""

    def __init__(self, disassembly: str) -> None:
        lines = re.findall(r"^\t(.*?)// (\w+):.*?(?:<\w+\+0x(\w+)>)?$", disassembly, re.MULTILINE)
        code = {
            int(address, 16) - int(lines[0][1], 16): parse_instruction(words, int(to, 16) if to else None)
            for words, address, to in lines
        }
        targets = {instruction.target for instruction in code.values()}
        self.blocks: dict[int, list[Instruction]] = {0: []}
        self.successors: dict[int, list[int]] = {0: []}
        start, has_ended, falls_through = 0, False, True
        for offset, instruction in code.items():
            if offset and (has_ended or offset in targets):
                self.successors[start] += [offset] if falls_through else []
                start, self.blocks[offset], self.successors[offset] = offset, [], []
            self.blocks[start].append(instruction)
            self.successors[start] += [] if instruction.target is None else [instruction.target]
            falls_through = instruction.name not in ("s_branch", "s_endpgm")
            has_ended = instruction.target is not None or not falls_through
        self.back_edges: list[tuple[int, int]] = []
        self.predecessors: dict[int, list[int]] = {0: []}
        """Without the back edges."""
        self._search([0])

    def _search(self, path: list[int]) -> None:
        for block in self.successors[path[-1]]:
            if block in path:
                self.back_edges.append((path[-1], block))
                continue
            is_new = block not in self.predecessors
            self.predecessors.setdefault(block, []).append(path[-1])
            if is_new:
                self._search([*path, block])

    def best_path(self, first: int, last: int, worth: Callable[[Instruction], int]) -> list[int]:
        best = {first: (0, [first])}
        for block in graphlib.TopologicalSorter(self.predecessors).static_order():
            if ways := [best[earlier] for earlier in self.predecessors[block] if earlier in best]:
                total, path = max(ways)
                best[block] = total + sum(map(worth, self.blocks[block])), [*path, block]
        return best[last][1]

    def main_loop(self) -> tuple[list[Instruction], list[Instruction]]:
        """The shortest way to the innermost loop with the most matrix instructions, and one iteration of it.

        The iteration does every load and store, and skips the arithmetic that is only sometimes needed, such
        as attention's masking of a last tile.
        """

        def usual(instruction: Instruction) -> int:
            return 10000 if MATRIX.match(instruction.name) or MEMORY.match(instruction.name) else -1

        def instructions(path: list[int]) -> list[Instruction]:
            return [instruction for block in path for instruction in self.blocks[block]]

        def rank(path: list[int]) -> tuple[int, int]:
            return sum(bool(MATRIX.match(one.name)) for one in instructions(path)), -len(path)

        loop = max((self.best_path(head, latch, usual) for latch, head in self.back_edges), key=rank)
        return instructions(self.best_path(0, loop[0], lambda _: -1)[:-1]), instructions(loop)


OPERATIONS: dict[str, Callable[..., Lanes]] = {
    "mov movk": lambda a: a,
    "not": lambda a: ~a,
    "and": lambda a, b: a & b,
    "andn2 and_not1": lambda a, b: a & ~b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "add add_nc add_co addk addk_co": lambda a, b: a + b,
    "sub sub_nc sub_co": lambda a, b: a - b,
    "subrev subrev_nc": lambda a, b: b - a,
    "mul mulk mul_lo mul_u32 mul_i32": lambda a, b: a * b,
    "lshl": lambda a, b: a << b % 32,
    "lshr": lambda a, b: a >> b % 32,
    "lshlrev": lambda a, b: b << a % 32,
    "lshrrev": lambda a, b: b >> a % 32,
    "or3": lambda a, b, c: a | b | c,
    "xor3": lambda a, b, c: a ^ b ^ c,
    "add3": lambda a, b, c: a + b + c,
    "xad": lambda a, b, c: (a ^ b) + c,
    "and_or": lambda a, b, c: a & b | c,
    "lshl_or": lambda a, b, c: a << b % 32 | c,
    "lshl_add": lambda a, b, c: (a << b % 32) + c,
    "add_lshl": lambda a, b, c: (a + b) << c % 32,
    "mad_u32 mad_i32": lambda a, b, c: a * b + c,
    "bfi": lambda a, b, c: a & b | ~a & c,
    "bfe": lambda a, b, c=None: a >> b % 32 & (1 << (b >> 16 if c is None else c) % 32) - 1,
}
BY_NAME = {name: operation for names, operation in OPERATIONS.items() for name in names.split()}


@dataclass
class LdsAccess:
    is_write: bool
    width: int
    """In bytes."""
    addresses: Lanes | None
    """For each thread of the block, or None if they could not be worked out."""
    transposes: bool = False
    """Such a read has LDS's whole bandwidth, though it is 8 bytes wide."""


class Threads:
    """The registers of a block, as far as they are known."""

    def __init__(self, count: int, wave_size: int) -> None:
        self.registers: dict[str, Lanes] = {"v0": np.arange(count)}
        self.count, self.wave_size = count, wave_size

    def read(self, operand: str) -> Lanes | None:
        if re.fullmatch(r"-?\d+|0x\w+", operand):
            return np.full(self.count, int(operand, 0) & 0xFFFFFFFF)
        return self.registers.get(operand)

    def result(self, instruction: Instruction) -> Lanes | None:
        typed = re.fullmatch(r"[sv]_(\w+)_([biu]32|[iu]24)", instruction.name)
        if not typed:
            return None
        name = typed[1]
        # The constant of s_addk and s_mulk is signed, and their destination is an operand.
        inputs = [self.read(operand) for operand in instruction.operands[not re.match("addk|mulk", name) :]]
        values = [value for value in inputs if value is not None]
        if len(values) < len(inputs):
            return None
        if re.match("movk|addk|mulk", name):
            values[-1] = (values[-1] ^ 0x8000) - 0x8000
        if name == "readfirstlane":
            return np.repeat(values[0][:: self.wave_size], self.wave_size)
        if name == "bitop3":
            rows = [row for row in range(8) if int(instruction.modifiers["bitop3"], 0) >> row & 1]
            terms = [[x if row & 4 >> i else ~x for i, x in enumerate(values)] for row in rows]
            return functools.reduce(np.bitwise_or, (a & b & c for a, b, c in terms))
        is_modelled = name in BY_NAME and instruction.name not in ("v_bfe_i32", "s_bfe_i32")
        return BY_NAME[name](*values) if is_modelled else None

    def run(self, instruction: Instruction) -> None:
        halves = [half for half in (instruction, instruction.second) if half]
        for half, result in [(half, self.result(half)) for half in halves]:
            if re.match(r"s_(cmp|bitcmp)|\w+_(write|store)", half.name) or half.is_direct_load:
                continue
            has_carry = re.match("v_.*(_co_|mad_.64|div_scale)", half.name)
            for operand in half.operands[: 2 if has_carry else 1]:
                if written := re.fullmatch(r"([sv])\[?(\d+):?(\d*)\]?(\.[lh])?", operand):
                    for number in range(int(written[2]), int(written[3] or written[2]) + 1):
                        self.registers.pop(f"{written[1]}{number}", None)
            if result is not None:
                self.registers[half.operands[0]] = result & 0xFFFFFFFF

    def accesses(self, instruction: Instruction) -> Iterator[LdsAccess]:
        if instruction.is_direct_load:
            yield LdsAccess(True, 16, 16 * np.arange(self.count))
        if not (access := LDS_ACCESS.match(instruction.name)):
            return
        is_write, width = access[1] in ("write", "store"), int(access[4]) // 8
        base = self.read(instruction.operands[0 if is_write else 1])
        unit = 1 if not access[2] else width * (64 if access[3] else 1)
        for name in ("offset0", "offset1") if access[2] else ("offset",):
            offset = unit * int(instruction.modifiers.get(name, "0"))
            yield LdsAccess(
                is_write, width, None if base is None else base + offset, "_tr_" in instruction.name
            )


def lds_accesses(
    way: list[Instruction], loop: list[Instruction], count: int, wave_size: int
) -> list[LdsAccess]:
    """Those of the first iteration, by a block of `count` threads."""
    threads = Threads(count, wave_size)
    accesses: list[LdsAccess] = []
    for instruction in way:
        threads.run(instruction)
    for instruction in loop:
        accesses += threads.accesses(instruction)
        threads.run(instruction)
    return accesses
