"""Matrices for the tests of ingot.linalg, and LAPACK's results for them."""

import numpy as np
from scipy.linalg import get_lapack_funcs


def definite(n, dtype=np.float32, batch=(), seed=0):
    """X'X / rows with a damped diagonal, as GPTQ builds."""
    x = np.random.default_rng(seed).normal(size=(*batch, max(n // 2, 1), n))
    return (x.swapaxes(-1, -2) @ x / x.shape[-2] + 0.1 * np.eye(n)).astype(dtype)


def conditioned(n, condition, seed=0):
    """With random eigenvectors, and eigenvalues in geometric progression."""
    vectors = np.linalg.qr(np.random.default_rng(seed).normal(size=(n, n)))[0]
    a = vectors * np.geomspace(1, 1 / condition, n) @ vectors.T
    return (a + a.T) / 2


def correlated(n, condition):
    """A smooth kernel with all elements positive, whose leading blocks are ill-conditioned too."""
    places = np.linspace(0, 20, n)
    a = np.exp(-((places[:, None] - places) ** 2))
    return a + a.sum(axis=1).max() / condition * np.eye(n)


def badly_scaled(n, decades, seed=0):
    scales = 10.0 ** np.random.default_rng(seed).uniform(-decades, decades, n)
    return conditioned(n, 1e3, seed) * scales * scales[:, None]


HARD_MATRICES = {
    "nearly diagonal": lambda n: np.eye(n) + 0.1 * conditioned(n, 10),
    "condition 10": lambda n: conditioned(n, 10),
    "condition 1e4": lambda n: conditioned(n, 1e4),
    "condition 1e6": lambda n: conditioned(n, 1e6),
    "correlated 1e3": lambda n: correlated(n, 1e3),
    "correlated 1e6": lambda n: correlated(n, 1e6),
    "scaled by 1e±12": lambda n: badly_scaled(n, 12),
}


def lapack_results(a):
    """The lower factor and the inverse, computed in a's own type."""
    potrf, potri = get_lapack_funcs(("potrf", "potri"), (a,))
    factor, info = potrf(a, lower=True, clean=True)
    assert info == 0
    inverse = potri(factor, lower=True)[0]
    return factor, inverse + np.tril(inverse, -1).T


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


def errors(a, factor, inverse):
    """The factor's backward error, and the inverse's error, both with a's diagonal scaled to ones.

    The scaling makes every row count, however small. `a` is float32, so that float64 gives the truth.
    """
    a, factor, inverse = (np.asarray(x, np.float64) for x in (a, factor, inverse))
    scales = np.sqrt(np.outer(np.diag(a), np.diag(a)))
    return (
        relative_error(factor @ factor.T / scales, a / scales),
        relative_error(inverse * scales, lapack_results(a / scales)[1]),
    )
