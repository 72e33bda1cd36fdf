"""The converters against eager PyTorch, on the values at which a formula is most likely to fail."""

import math

import pytest

from torch_support import compiled, fresh_compiler, on_devices, torch  # noqa: F401

F = torch.nn.functional
SPECIAL = (
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    3.0,
    0.1,
    -7.0,
    8.0,
    1000.0,
    -100.0,
    math.inf,
    -math.inf,
    math.nan,
)


def assert_agree(function, *operands, **tolerances):
    torch.testing.assert_close(
        compiled(function)(*operands), function(*operands), equal_nan=True, **tolerances
    )


def of_floats(x):
    column, pairs = x[:, None], torch.cartesian_prod(x, x)
    results = {name: getattr(torch, name)(x) for name in (
        "asinh", "atanh", "exp2", "expm1", "frac", "log1p", "log2", "log10", "logit", "relu", "round",
        "rsqrt", "sigmoid", "sign", "tanh", "trunc",
    )}  # fmt: skip
    results |= {name: getattr(F, name)(x) for name in (
        "elu", "hardshrink", "hardsigmoid", "hardtanh", "leaky_relu", "logsigmoid", "silu", "softplus",
    )}  # fmt: skip
    results |= {name: getattr(torch, name)(column, x) for name in (
        "atan2", "div", "floor_divide", "fmod", "le", "logaddexp", "maximum", "ne", "pow", "remainder",
        "xlogy",
    )}  # fmt: skip
    results |= {name: getattr(pairs, name)(-1) for name in (
        "amax", "any", "argmax", "argmin", "cumsum", "logsumexp", "nansum", "prod", "softmax", "sum", "var",
    )}  # fmt: skip
    return results | {
        "roots": (x**0.5, x**-0.5),
        "sorted": x.sort(stable=True)[0],
        "clamp": x.clamp(column, x[6]),
    }


@on_devices
@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.bfloat16]
    + [pytest.param(dtype, marks=pytest.mark.slow) for dtype in (torch.float16, torch.float64)],
    ids=str,
)
def test_nan_and_infinities(target, dtype):
    # Eager mode rounds each step of a formula to 16 bits, and Ingot only the last.
    step = torch.finfo(dtype).eps
    tolerances = {"rtol": 2 * step, "atol": step} if dtype.itemsize == 2 else {}
    assert_agree(of_floats, torch.tensor(SPECIAL, dtype=dtype, device=target), **tolerances)


@on_devices
def test_the_sign_of_zero(target):
    def function(x):
        zeros = x - 0, 0 - x, x * 0, x // 5, x // -5, x.fmod(1), x.trunc(), x**0.5, F.leaky_relu(x)
        return 1 / torch.stack(zeros)

    assert_agree(function, torch.tensor([0.0, -0.0, 0.25, -0.25, 2, -2], device=target))


@on_devices
def test_a_product_with_a_factor_of_zero_is_left_out(target):
    def function(bias, x):
        return (
            torch.addmm(bias, x, x, alpha=0, beta=2),
            torch.addmm(x, bias, bias, beta=0),
            torch.addmv(bias[0], x, x[0], alpha=0),
            torch.addmv(x[0], bias, bias[0], alpha=3, beta=0),
        )

    bias, x = torch.randn(2, 2), torch.full((2, 2), math.nan)
    actual = compiled(function)(bias.to(target), x.to(target))
    torch.testing.assert_close(actual, function(bias, x), check_device=False)


@on_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_logarithms_of_powers_are_whole(target, dtype):
    twos, tens = (
        torch.arange(-60, 60, dtype=dtype, device=target),
        torch.arange(11, dtype=dtype, device=target),
    )
    powers = (x.new_tensor([base ** int(n) for n in x]) for base, x in ((2, twos), (10, tens)))
    actual = compiled(lambda x, y: (x.log2(), y.log10()))(*powers)
    torch.testing.assert_close(actual, (twos, tens), rtol=0, atol=0)


@on_devices
def test_a_variance_whose_sum_of_squares_overflows(target):
    def function(x):
        return x.var(), x.std(), torch.var_mean(x, correction=0), torch.std_mean(x)

    x = torch.tensor([1e19, -1e19, 1.5e19, 1e19])
    torch.testing.assert_close(compiled(function)(x.to(target)), function(x), check_device=False)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_deviation_whose_square_does_not_fit(scale):
    assert_agree(lambda x: x.std(), torch.randn(5) * scale, rtol=1e-6, atol=0)


@on_devices
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_scalars_are_rounded_only_where_eager_mode_rounds_them(target, dtype):
    def function(x, scalar):
        scaled = x * 1.003, x * scalar, scalar * x, x // 0.0103, F.leaky_relu(-x, 1.003)
        return scaled, x + 1.003, 1.003 - x, x - scalar, x % 0.1, x > 1.003, x.clamp(min=1.003)

    x = torch.linspace(1, 2, 129, device=target).to(dtype)
    assert_agree(function, x, torch.tensor(1.003), rtol=0, atol=0)


def of_integers(x):
    # The least integer over -1 stops the process in eager mode.
    column, divisors = x[:, None], x.where((x != 0) & (x + 1 != 0), 3)
    results = {name: getattr(torch, name)(column, x) for name in (
        "add", "bitwise_left_shift", "bitwise_right_shift", "lt", "maximum", "mul", "sub", "true_divide",
    )}  # fmt: skip
    results |= {
        name: getattr(torch, name)(column, divisors) for name in ("floor_divide", "fmod", "remainder")
    }
    results |= {
        name: getattr(x, name)()
        for name in ("abs", "argmax", "argmin", "bool", "float", "neg", "sign", "sum")
    }
    return results | {
        "by a scalar": (x // 10, x % 10, x.div(10, rounding_mode="trunc"), x**3, x * 100, x < 100),
        "sorted": x.sort(descending=True, stable=True),
    }


@on_devices
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64], ids=str)
def test_the_ends_of_integer_types(target, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    numbers = [0, 1, 2, 7, 10, high - 1, high, low, low + 1, low + 2] + ([-1, -7] if low else [])
    assert_agree(of_integers, torch.tensor(numbers, dtype=dtype, device=target))
