"""Times a Cholesky factor and inverse: on a GPU beside PyTorch, and on the CPU beside SciPy.

The matrix is the kind that GPTQ builds, X'X / 4096 with 0.1 added to its diagonal. The residual is
|A inverse(A) v - v| / |v| for random vectors v, computed in float64.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ingot import linalg

ROWS = 4096
DAMPING = 0.1


def timed(work: Callable[[], Any], runs: int, clock: Callable[[], float]) -> tuple[Any, float]:
    """The result, and the median milliseconds of the runs after the first."""
    times = []
    result = None
    for _ in range(runs + 1):
        del result
        start = clock()
        result = work()
        times.append(clock() - start)
    return result, 1e3 * statistics.median(times[1:])


def report(n: int, name: str, factor_ms: float, inverse_ms: float, residual: float, more: str = "") -> None:
    print(
        f"{n:6} {name:9} factor {factor_ms:9.3f} ms  inverse {inverse_ms:9.3f} ms  "
        f"both {factor_ms + inverse_ms:9.3f} ms  residual {residual:.1e}{more}",
        flush=True,
    )


def on_cpu(n: int, dtype: str, clock: Callable[[], float]) -> None:
    from scipy.linalg import get_lapack_funcs

    random = np.random.default_rng(0)
    x = random.normal(size=(ROWS, n)).astype(dtype)
    # Column-major, so that SciPy need not transpose it.
    a = (x.T @ x / ROWS + DAMPING * np.eye(n, dtype=dtype)).T
    probe = random.normal(size=(n, 8))
    potrf, potri = get_lapack_funcs(("potrf", "potri"), (a,))

    def measure(name: str, factorize: Callable[[Any], Any], invert: Callable[[Any], Any]) -> None:
        factor, factor_ms = timed(lambda: factorize(a), 3, clock)
        inverse, inverse_ms = timed(lambda: invert(factor), 3, clock)
        whole = np.tril(inverse) + np.tril(inverse, -1).T
        residual = np.linalg.norm(a @ (whole @ probe) - probe) / np.linalg.norm(probe)
        report(n, name, factor_ms, inverse_ms, float(residual))

    measure("ingot", linalg.cholesky, linalg.cholesky_inverse)
    measure("scipy", lambda a: potrf(a, lower=True)[0], lambda factor: potri(factor, lower=True)[0])


class GpuCase:
    def __init__(self, n: int, dtype: str) -> None:
        import torch

        self.torch, self.n = torch, n
        torch.manual_seed(0)
        x = torch.randn(ROWS, n, device="cuda", dtype=getattr(torch, dtype))
        self.a = (x.T @ x).div_(ROWS)
        self.a.diagonal().add_(DAMPING)
        self.probe = torch.randn(n, 8, device="cuda", dtype=torch.float64)

    def clock(self) -> float:
        self.torch.cuda.synchronize()
        return time.perf_counter()

    def residual(self, inverse: Any) -> float:
        v = self.probe
        for matrix in (inverse, self.a):
            v = self.torch.cat([rows.double() @ v for rows in matrix.split(4096)])
        return float((v - self.probe).norm() / self.probe.norm())

    def measure(self, name: str, factorize: Callable[[Any], Any], invert: Callable[[Any], Any]) -> None:
        runs = 15 if self.n <= 4096 else 1
        factor, factor_ms = timed(lambda: factorize(self.a), runs, self.clock)
        inverse, inverse_ms = timed(lambda: invert(factor), runs, self.clock)
        report(self.n, name, factor_ms, inverse_ms, self.residual(self.torch.from_dlpack(inverse)))

    def measure_in_place(self) -> None:
        """Working memory stays with the plans, so what is held at the end is the peak."""
        matrix = self.a.clone()
        linalg.release_plans()
        free = self.torch.cuda.mem_get_info()[0]
        rounds = []
        for _ in range(2):
            matrix.copy_(self.a)
            start = self.clock()
            linalg.cholesky(matrix, out=matrix)
            middle = self.clock()
            linalg.cholesky_inverse(matrix, out=matrix)
            rounds.append((1e3 * (middle - start), 1e3 * (self.clock() - middle)))
        memory = 1 + (free - self.torch.cuda.mem_get_info()[0]) / matrix.nbytes
        more = f"  first calls {sum(rounds[0]):.0f} ms  memory {memory:.2f} matrices"
        report(self.n, "in place", *rounds[1], self.residual(matrix), more)

    def check_diagonal(self) -> None:
        """An upper triangle that is read from below, through a column-major factor, with NaN above it."""
        a = self.a.uniform_(1e-6, 1).triu_()
        factor = self.torch.full_like(a, float("nan")).T
        linalg.cholesky(a, out=factor)
        expected = 1 / a.diagonal().double()
        for first in range(0, self.n, 4096):
            rows = factor[first : first + 4096]
            rows += self.torch.full_like(rows, float("nan")).triu_(first + 1)
        inverse = self.torch.from_dlpack(linalg.cholesky_inverse(factor, out=a))
        others = sum(int(rows.count_nonzero()) for rows in inverse.split(4096)) - self.n
        error = float((inverse.diagonal() / expected - 1).abs().max())
        print(f"{self.n:6} diagonal  {others} other elements are not zero; the largest error is {error:.1e}")
        if others != 0 or not error < 4e-7:
            sys.exit("the inverse of a diagonal matrix is wrong")


def on_gpu(n: int, dtype: str, largest_peer: int) -> None:
    case = GpuCase(n, dtype)
    if n <= largest_peer:
        case.measure("ingot", linalg.cholesky, linalg.cholesky_inverse)
        case.measure("pytorch", case.torch.linalg.cholesky, case.torch.cholesky_inverse)
    if n >= 16384:
        case.measure_in_place()
        case.check_diagonal()
    case.torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument(
        "--cpu-time", action="store_true", help="count the process's time, for a busy machine"
    )
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--largest-peer", type=int, default=16384, help="larger matrices run in place only")
    arguments = parser.parse_args()
    for n in arguments.sizes:
        if arguments.cpu:
            on_cpu(n, arguments.dtype, time.process_time if arguments.cpu_time else time.perf_counter)
        else:
            on_gpu(n, arguments.dtype, arguments.largest_peer)


if __name__ == "__main__":
    main()
