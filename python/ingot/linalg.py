"""Cholesky factors and triangular systems, with PyTorch's meanings.

Operands are float32 or float64 arrays [batch..., rows, columns] with any strides, on the host or a GPU. Only
the triangle that `upper` names is read. A result is a dense `ingot.Tensor`, on the GPU if an operand was.

Keywords:
    out: An array to write the result to, which is then returned. It may be an operand.
    target, device: Where to compute. By default, where the operands are.
    stream: The driver's handle of the stream to work on.
    check: Whether to wait for the result, and raise an InputError if it is not finite. Without it and with
        a stream, a call whose result stays on the GPU returns once the work is queued.
"""

from typing import Any, NamedTuple

from ingot import _core
from ingot._core import Tensor
from ingot._errors import InputError

__all__ = [
    "Factorization",
    "NotPositiveDefiniteError",
    "cholesky",
    "cholesky_ex",
    "cholesky_inverse",
    "cholesky_solve",
    "release_plans",
    "solve_triangular",
]


class NotPositiveDefiniteError(InputError):
    """A matrix is not positive definite, or not finite.

    Attributes:
        pivot: The first that failed, counting from 1.
        matrix: The matrix's position in the flattened batch.
    """

    def __init__(self, message: str, pivot: int = 0, matrix: int = 0) -> None:
        super().__init__(message)
        self.pivot = pivot
        self.matrix = matrix


class Factorization(NamedTuple):
    factor: Tensor | Any
    info: Tensor
    """int64 [batch...]: 0, or the first pivot that failed, counting from 1."""


def cholesky(
    a: object,
    *,
    upper: bool = False,
    out: object = None,
    target: str | None = None,
    device: int | None = None,
    stream: int | None = None,
    check: bool = True,
) -> Tensor | Any:
    """The L for which a = L L', or with `upper` the U for which a = U' U. The other triangle is zero."""
    return _core.cholesky(a, locals())


def cholesky_ex(
    a: object,
    *,
    upper: bool = False,
    out: object = None,
    target: str | None = None,
    device: int | None = None,
    stream: int | None = None,
) -> Factorization:
    """As `cholesky`, but a pivot that fails is reported rather than raised."""
    return Factorization(*_core.cholesky_ex(a, locals()))


def cholesky_inverse(
    factor: object,
    upper: bool = False,
    *,
    out: object = None,
    target: str | None = None,
    device: int | None = None,
    stream: int | None = None,
    check: bool = True,
) -> Tensor | Any:
    """The whole inverse of the matrix that has this Cholesky factor."""
    return _core.cholesky_inverse(factor, locals())


def cholesky_solve(
    b: object,
    factor: object,
    upper: bool = False,
    *,
    out: object = None,
    target: str | None = None,
    device: int | None = None,
    stream: int | None = None,
    check: bool = True,
) -> Tensor | Any:
    """The x for which a x = b, given a's Cholesky factor. The batch axes broadcast."""
    return _core.cholesky_solve(b, factor, locals())


def solve_triangular(
    a: object,
    b: object,
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
    out: object = None,
    target: str | None = None,
    device: int | None = None,
    stream: int | None = None,
    check: bool = True,
) -> Tensor | Any:
    """The x for which a x = b, or without `left`, x a = b. The batch axes broadcast.

    With `unitriangular`, a's diagonal is taken to be ones, and is not read.
    """
    return _core.solve_triangular(a, b, locals())


def release_plans() -> None:
    """Drops the plans that are kept for sizes that recur, and returns idle GPU memory to the driver."""
    _core.release_linalg_plans()
