"""Cholesky factors and triangular systems."""

import torch

from ingot.torch._graph import Value
from ingot.torch._operators.assertions import has_none
from ingot.torch._operators.layers import swap_last
from ingot.torch._operators.movement import diagonal
from ingot.torch._operators.table import Call, converts, require


def _require_wide(x: Value) -> None:
    require(x.dtype in (torch.float32, torch.float64), f"on {x.dtype}")


@converts("linalg_cholesky_ex")
def _cholesky(c: Call, x: Value, upper: bool, checks: bool) -> list[Value]:
    _require_wide(x)
    require(not checks, "with check_errors")
    return c.g.ops("ingot.Cholesky", [x], [x.dtype, torch.int64], upper=upper)


@converts("cholesky_inverse")
def _cholesky_inverse(c: Call, factor: Value, upper: bool) -> Value:
    _require_wide(factor)
    zeros = diagonal(c, factor, 0, -2, -1).compare("Equal", 0)
    c.g.check(has_none(zeros), "cholesky_inverse: an element of the diagonal is zero")
    return factor.op("ingot.CholeskyInverse", upper=upper)


@converts("linalg_solve_triangular")
def _solve_triangular(c: Call, a: Value, b: Value, upper: bool, left: bool, has_ones: bool) -> Value:
    _require_wide(a)
    if left:
        return a.op("ingot.TriangularSolve", b, upper=upper, unit_diagonal=has_ones)
    a, b = (x.transpose(swap_last(x.rank)) for x in (a, b))
    x = a.op("ingot.TriangularSolve", b, upper=not upper, unit_diagonal=has_ones)
    return x.transpose(swap_last(c.result.dim()))


@converts("cholesky_solve")
def _cholesky_solve(c: Call, b: Value, factor: Value, upper: bool) -> Value:
    _require_wide(factor)
    flipped = factor.transpose(swap_last(factor.rank))
    lower, higher = (flipped, factor) if upper else (factor, flipped)
    return higher.op("ingot.TriangularSolve", lower.op("ingot.TriangularSolve", b, upper=0), upper=1)
