import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
import scipy.linalg

import ingot
from ingot import linalg
from linalg_support import HARD_MATRICES, definite, errors, lapack_results, relative_error

TOLERANCES = {np.float32: 2e-5, np.float64: 1e-13}
# Within one panel, across panels with an odd remainder, and past the CPU's deepest update.
ORDERS = (1, 7, 64, 131, 300)


def orders(target):
    return ORDERS[:-1] if target == "sim" else ORDERS


def host(tensor):
    return np.asarray(tensor.to_host() if isinstance(tensor, ingot.Tensor) else tensor)


def swapped(a):
    return a.swapaxes(-1, -2)


def only_triangle(a, upper, unit=False):
    """With NaN wherever nothing may be read."""
    kept = np.tri(a.shape[-1], k=-1 if unit else 0, dtype=bool)
    return np.where(kept.T if upper else kept, a, np.nan).astype(a.dtype)


def exact_factor(a, upper=False):
    factor = np.linalg.cholesky(a.astype(np.float64))
    return swapped(factor) if upper else factor


def placed(array, target):
    """In the target's memory."""
    return array.copy() if target in ("ref", "cpu") else ingot.to_device(array, target)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("upper", [False, True])
def test_factor_and_inverse(target, dtype, upper):
    for n in orders(target):
        a = definite(n, dtype)
        factor = host(linalg.cholesky(only_triangle(a, upper), upper=upper, target=target))
        assert factor.dtype == dtype
        assert relative_error(factor, exact_factor(a, upper)) < TOLERANCES[dtype]
        assert not (np.tril(factor, -1) if upper else np.triu(factor, 1)).any()
        inverse = host(linalg.cholesky_inverse(only_triangle(factor, upper), upper, target=target))
        assert relative_error(inverse, np.linalg.inv(a.astype(np.float64))) < TOLERANCES[dtype]
        np.testing.assert_array_equal(inverse, inverse.T)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(("unit", "dtype"), [(False, np.float32), (True, np.float32), (False, np.float64)])
def test_solve_triangular(target, upper, left, unit, dtype):
    for n, count in zip(orders(target), (3, 1, 70, 5, 600), strict=False):
        a = exact_factor(definite(n) + np.eye(n), upper).astype(dtype)
        b = np.random.default_rng(1).normal(size=(n, count)).astype(dtype)
        expected = scipy.linalg.solve_triangular(
            a.astype(np.float64), b, trans=0 if left else 1, lower=not upper, unit_diagonal=unit
        )
        x = linalg.solve_triangular(
            only_triangle(a, upper, unit),
            b if left else b.T.copy(),
            upper=upper,
            left=left,
            unitriangular=unit,
            target=target,
        )
        assert relative_error(host(x), expected if left else expected.T) < TOLERANCES[dtype]


@pytest.mark.parametrize("upper", [False, True])
def test_batches_and_their_broadcasting(target, upper):
    a = definite(70, batch=(2, 3))
    factor = host(linalg.cholesky(a, upper=upper, target=target))
    assert relative_error(factor, exact_factor(a, upper)) < 2e-5
    inverse = np.linalg.inv(a.astype(np.float64))
    assert relative_error(host(linalg.cholesky_inverse(factor, upper, target=target)), inverse) < 2e-5
    b = np.random.default_rng(1).normal(size=(3, 70, 4)).astype(np.float32)
    for part in (np.s_[:], np.s_[:, :1], np.s_[0, 0]):
        x = linalg.cholesky_solve(b, only_triangle(factor[part], upper), upper, target=target)
        assert relative_error(host(x), inverse[part] @ b) < 2e-5


LAYOUTS = {
    "rows": lambda a: a.copy(),
    "columns": np.asfortranarray,
    "gaps": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
}


@pytest.mark.parametrize("source", LAYOUTS)
@pytest.mark.parametrize("destination", [*LAYOUTS, "itself", "its transpose"])
def test_any_strides_and_out(target, source, destination):
    a = definite(70)
    factor = exact_factor(a).astype(np.float32)
    b = np.random.default_rng(1).normal(size=(70, 70)).astype(np.float32)
    cases = [
        (only_triangle(a, False), linalg.cholesky, exact_factor(a)),
        (only_triangle(factor, False), linalg.cholesky_inverse, np.linalg.inv(a.astype(np.float64))),
        (b, lambda x, **more: linalg.cholesky_solve(x, factor, **more), np.linalg.solve(a.astype(float), b)),
        (
            b,
            lambda x, **more: linalg.solve_triangular(factor, x, upper=False, left=False, **more),
            b @ np.linalg.inv(factor.astype(np.float64)),
        ),
    ]
    for values, function, expected in cases:
        operand = LAYOUTS[source](values)
        shared = {"itself": operand, "its transpose": operand.T}
        out = shared[destination] if destination in shared else LAYOUTS[destination](np.full_like(a, np.nan))
        assert function(operand, out=out, target=target) is out
        assert relative_error(out, expected) < 2e-5
        if destination not in shared:
            np.testing.assert_array_equal(operand, values)


@pytest.mark.parametrize("upper", [False, True])
def test_in_place_where_the_operand_lives(target, upper):
    a = definite(131)
    matrix = placed(only_triangle(a, upper), target)
    linalg.cholesky(matrix, upper=upper, out=matrix)
    fresh = linalg.cholesky_inverse(matrix, upper)
    assert fresh.device == ("cpu" if isinstance(matrix, np.ndarray) else matrix.device)
    linalg.cholesky_inverse(matrix, upper, out=matrix)
    assert relative_error(host(matrix), np.linalg.inv(a.astype(np.float64))) < 2e-5
    np.testing.assert_array_equal(host(fresh), host(matrix))


def test_a_solution_may_overwrite_its_matrix(target):
    factor, b = exact_factor(definite(70)).astype(np.float32), definite(70, seed=1)
    matrix = placed(factor, target)
    linalg.solve_triangular(matrix, b, upper=False, out=matrix)
    assert relative_error(host(matrix), np.linalg.solve(factor.astype(np.float64), b)) < 2e-5


def test_an_upper_triangle_read_from_below_is_diagonal(target):
    n = {"cpu": 700, "cuda": 5000}.get(target, 131)
    a = np.triu(np.random.default_rng(0).uniform(1e-6, 1, (n, n))).astype(np.float32)
    factor = np.asfortranarray(host(linalg.cholesky(a, target=target)))
    inverse = host(linalg.cholesky_inverse(factor, target=target))
    assert np.count_nonzero(inverse) == n
    np.testing.assert_allclose(np.diag(inverse), 1 / np.diag(a).astype(np.float64), rtol=4e-7)


@pytest.mark.parametrize("target", ["cpu", "sim", "cuda"], indirect=True)
@pytest.mark.parametrize("kind", HARD_MATRICES)
def test_error_is_within_twice_lapacks(target, kind):
    for n in {"cpu": [600], "sim": [200], "cuda": [600, 3000]}[target]:
        a = HARD_MATRICES[kind](n).astype(np.float32)
        factor = linalg.cholesky(a, target=target)
        own = errors(a, host(factor), host(linalg.cholesky_inverse(factor, target=target)))
        np.testing.assert_array_less(own, 2 * np.array(errors(a, *lapack_results(a))))


def test_empty_operands(target):
    for shape in [(0, 0), (3, 0, 0), (0, 4, 4)]:
        factor, info = linalg.cholesky_ex(np.zeros(shape, np.float32), target=target)
        assert factor.shape == shape
        np.testing.assert_array_equal(host(info), np.zeros(shape[:-2], np.int64), strict=True)
        assert linalg.cholesky_inverse(factor, target=target).shape == shape
    assert linalg.cholesky_solve(np.zeros((4, 0)), np.eye(4), target=target).shape == (4, 0)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("pivot", [1, 64, 65, 131])
def test_the_first_failing_pivot_is_named(target, upper, pivot):
    a = definite(131, batch=(3,))
    a[1, pivot - 1, pivot - 1] = a[1, 130, 130] = -1
    a[2, 2, 1] = a[2, 1, 2] = 50
    with pytest.raises(linalg.NotPositiveDefiniteError) as caught:
        linalg.cholesky(a, upper=upper, target=target)
    caught.match(f"matrix 1 of the batch is not positive definite: pivot {pivot} of 131 is -")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.pivot, error.matrix) == (pivot, 1)
    factor, info = linalg.cholesky_ex(a, upper=upper, target=target)
    assert host(info).tolist() == [scipy.linalg.lapack.spotrf(matrix)[1] for matrix in a] == [0, pivot, 3]
    assert relative_error(host(factor)[0], exact_factor(a[0], upper)) < 2e-5


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("place", [(100, 100), (100, 3), (100, 99)])
def test_elements_that_are_not_finite(target, value, place):
    a = np.eye(131, dtype=np.float32)
    a[place] = value
    with pytest.raises(linalg.NotPositiveDefiniteError, match=r"the matrix is not finite.*pivot 101 of 131"):
        linalg.cholesky(a, target=target)
    with pytest.raises(ingot.InputError, match="the factor is singular or not finite"):
        linalg.cholesky_inverse(a, target=target)
    b = np.ones((131, 2), np.float32)
    with pytest.raises(ingot.InputError, match="the system has no finite solution"):
        linalg.solve_triangular(a, b, upper=False, target=target)


@pytest.mark.parametrize("diagonal", [1e-40, 3e38])
def test_a_diagonal_whose_reciprocal_is_out_of_range(diagonal):
    matrix = np.float32([[diagonal]])
    assert np.asarray(linalg.solve_triangular(matrix, matrix, upper=False, target="cpu")) == 1


def test_an_out_that_overlaps_itself_is_refused():
    out = np.lib.stride_tricks.as_strided(np.zeros(4), (2, 2), (8, 8))
    with pytest.raises(ingot.InputError, match="repeats or interleaves its elements"):
        linalg.cholesky(np.eye(2), out=out)


def test_a_singular_triangle(target):
    a, b = np.diag([1.0, 0.0, 2.0]), np.ones((3, 1))
    with pytest.raises(ingot.InputError, match="singular"):
        linalg.cholesky_inverse(a, target=target)
    with pytest.raises(ingot.InputError, match="singular"):
        linalg.cholesky_solve(b, a, target=target)
    assert host(linalg.solve_triangular(a, b, upper=False, target=target, check=False))[1, 0] == np.inf


def test_a_size_that_does_not_fit(target):
    with pytest.raises(ingot.OutOfMemoryError, match="cannot allocate 4503599627370496 bytes"):
        linalg.cholesky(np.broadcast_to(np.float32(1), (2**25, 2**25)), target=target)


def test_a_size_that_overflows():
    a = np.broadcast_to(np.float32(1), (2**40, 1, 1, 1))
    with pytest.raises(ingot.Error, match="overflow"):
        linalg.cholesky_solve(a.reshape(1, 2**40, 1, 1), a)


EYE = np.eye(3, dtype=np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.cholesky(np.ones((2, 3))), r"float64\[2, 3\], but must be square"),
        (lambda: linalg.cholesky(np.ones(3)), "at least two axes"),
        (lambda: linalg.cholesky(None), "argument 'a' is of type NoneType"),
        (lambda: linalg.cholesky_inverse(EYE.astype(np.float16)), "must be float32 or float64"),
        (lambda: linalg.cholesky_solve(np.ones((3, 2)), EYE), "must have the type of the matrix"),
        (lambda: linalg.solve_triangular(EYE, EYE[:, :2], upper=True, left=False), "as many columns"),
        (lambda: linalg.cholesky_solve(np.stack([EYE] * 2), np.stack([EYE] * 3)), "do not broadcast"),
        (
            lambda: linalg.cholesky(EYE, out=np.ones((3, 3))),
            r"out is float64\[3, 3\], but the result is float32",
        ),
        (lambda: linalg.cholesky(EYE, out=np.broadcast_to(EYE, (3, 3))), "read-only"),
        (lambda: linalg.cholesky(EYE, upper="yes"), "upper is 'yes', but must be True or False"),
        (lambda: linalg.cholesky(EYE, target="tpu"), "target is 'tpu'"),
        (lambda: linalg.cholesky(EYE, target="cuda:sm_90"), "no device"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ingot.Error, match=message):
        call()


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_threads_share_plans_and_get_the_same_bits(target):
    matrices = [definite(n) for n in (70, 200)]
    expected = [host(linalg.cholesky(a, target=target)) for a in matrices]

    def work(turn):
        if turn % 5 == 0:
            linalg.release_plans()
        np.testing.assert_array_equal(
            host(linalg.cholesky(matrices[turn % 2], target=target)), expected[turn % 2]
        )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(24)))


GRAPH = """
<ir_version: 10, opset_import: ["": 21, "ingot": 1]>
regress (float[batch, n, n] a, float[n, 2] b)
    => (float[batch, n, 2] x, float[batch, n, 2] y, int64[batch] info) {
  doubled = Add(a, a)
  factor, info = ingot.Cholesky<upper = 1>(doubled)
  inverse = ingot.CholeskyInverse<upper = 1>(factor)
  twice = Add(inverse, inverse)
  lower = Transpose<perm = [0, 2, 1]>(factor)
  half = ingot.TriangularSolve(lower, b)
  x = ingot.TriangularSolve<upper = 1>(factor, half)
  y = MatMul(twice, b)
}
"""


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_operators_inside_a_graph(target, precision):
    program = ingot.compile(onnx.parser.parse_model(GRAPH), target, precision=precision, tune="none")
    for batch, n in [(2, 70), (3, 70), (2, 9)]:
        a, b = definite(n, batch=(batch,)), np.random.default_rng(1).normal(size=(n, 2)).astype(np.float32)
        outputs = program.run({"a": a, "b": b})
        expected = np.linalg.solve(a.astype(np.float64), b)
        # Only the product may be narrowed.
        assert relative_error(outputs["x"], expected / 2) < 2e-5
        assert relative_error(outputs["y"], expected) < (2e-5 if precision == "fp32" else 2e-3)
        assert host(outputs["info"]).tolist() == [0] * batch


def test_a_graph_with_a_matrix_that_is_not_square():
    with pytest.raises(ingot.ModelError, match="must be square"):
        ingot.compile(
            onnx.parser.parse_model(GRAPH.replace("[batch, n, n]", "[2, 3, 4]").replace("[n,", "[3,")), "cpu"
        )
