"""Each operator of the PyTorch backend against eager PyTorch. A family is traced as one graph."""

import math

import pytest

import ingot
from torch_support import compiled, fresh_compiler, on_devices, torch  # noqa: F401

F = torch.nn.functional


def pointwise(x, y, n):
    p, unit, mask = x.abs() + 0.1, x.tanh() * 0.9, x > 0
    edges = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.1, math.inf, -math.inf, math.nan], device=x.device)
    results = {name: getattr(torch, name)(x) for name in (
        "abs", "asinh", "atan", "ceil", "cos", "cosh", "erf", "exp", "exp2", "expm1", "floor", "frac", "neg",
        "relu", "round", "sigmoid", "sin", "sinh", "square", "tanh", "trunc",
    )}  # fmt: skip
    results |= {name: getattr(torch, name)(p) for name in (
        "log", "log2", "log10", "log1p", "reciprocal", "rsqrt", "sqrt",
    )}  # fmt: skip
    results |= {name: getattr(torch, name)(unit) for name in ("acos", "asin", "atanh", "tan")}
    results |= {
        name: getattr(torch, name)(edges) for name in ("isnan", "isinf", "isfinite", "sign", "nan_to_num")
    }
    results |= {name: getattr(F, name)(x * 3) for name in (
        "celu", "elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "logsigmoid", "mish",
        "relu6", "selu", "silu", "softplus", "softsign", "softshrink",
    )}  # fmt: skip
    for name in (
        "add",
        "sub",
        "mul",
        "div",
        "maximum",
        "minimum",
        "fmod",
        "remainder",
        "eq",
        "ne",
        "lt",
        "ge",
    ):
        results[name], results[f"{name} of mixed types"] = (getattr(torch, name)(z, y) for z in (x, n))
    return results | {
        "acosh": torch.acosh(p + 1),
        "tanh gelu": F.gelu(x, approximate="tanh"),
        "prelu": F.prelu(x, y[:1]),
        "alpha": torch.sub(x, y, alpha=3),
        "reversed": 2 - x,
        "powers": (p**y, 2**x, x**2, p**-0.5, n**2),
        "integer division": (n // -3, n % -3, n.fmod(3), n.div(3, rounding_mode="trunc"), n / 2, n * 0.5),
        "float division": (x // y, x.div(y, rounding_mode="trunc"), edges[2:5] // 0.1),
        "atan2": (x.atan2(y), edges[:, None].atan2(edges)),
        "bits": (n & 5, n | 2, n ^ 3, ~n, n << 2, n >> 1),
        "booleans": (mask + (y > 0), mask * (y > 0), ~mask, mask ^ (y > 0), mask > (y > 0), mask + 1),
        "logical": (x.logical_and(n), n.logical_or(mask), n.logical_not(), n.logical_xor(x)),
        "clamp": (x.clamp(-0.5, 0.5), x.clamp(min=y), n.clamp(max=1.5), x.clamp_min(0), x.clamp(1, -1)),
        "where": (torch.where(mask, x, n), torch.where(mask, 1, 0.5), x.masked_fill(mask, -math.inf)),
        "casts": ((x * 4).int(), n.bool(), x.double(), x.half(), n.to(torch.uint8), x.view(torch.int32)),
        "of integers": (n.sin(), n.floor(), n > 0.5, n.abs()),
        "beyond float16": ((x * 1e-3).half() * 1e5, x.half() * 1e3 * 1e-8),
        "others": (x.lerp(y, 0.3), x.addcmul(x, y), torch.logaddexp(x, y)),
    }


def movement(x, y, n):
    written = x.clone()
    written[:, 1:3] = y
    written[0] *= 2
    written[:, :, ::2] += 1
    written[-1, -1, -1] = 7
    batch, rows, columns = x.shape
    results = {
        "written": written,
        "views": (
            x.view(batch, -1),
            x.transpose(0, 2).reshape(-1),
            x.movedim(0, -1),
            x[:1].squeeze(),
            x[None],
        ),
        "slices": (x[1:, -3:, ::2], x[:, -1], x[:, 9:], x.narrow(1, 1, 2), x[..., : columns // 2]),
        "pieces": (*x.split([1, rows - 1], 1), *x.chunk(2, -1), *x[:2].unbind(0)),
        "joined": (torch.cat([x, n], 1), torch.stack([x, x], -1), torch.cat([x.new_empty(0), x], 2)),
        "repeated": (y.expand(2, rows, -1), x.repeat(2, 1, 2, 1), x.repeat_interleave(2, 1)),
        "turned": (x.flip(0, -1), x.roll((1, -2), (1, 2)), x.roll(3), x.rot90(1, (1, 2))),
        "windows": (x.unfold(1, 2, 1), x.unfold(-1, 3, 2)),
        "diagonals": (x.diagonal(1, 1, 2), x.diagonal(-1, 2, 0), torch.diag_embed(y), x.tril(1), x.triu()),
        "pads": [F.pad(x, (2, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")],
        "crop": F.pad(x, (-1, 2, 1, 0), value=3),
        "filled": (torch.zeros_like(n), x.new_full((rows, 2), 1.5), torch.eye(rows, device=x.device)),
        "ranges": [torch.arange(*a, device=x.device) for a in ((rows,), (1, columns, 2), (0, 1, 0.3))],
        "linspace": torch.linspace(-1, 1, 5, device=x.device),
        "sizes as numbers": (x / columns, x * (rows * batch) ** 0.5, n + x.numel(), x[:, : int(rows * 0.5)]),
    }
    return torch.utils._pytree.tree_map(lambda value: value + 0, results)


def indexing(x, y, n):
    rows, columns = n[0, :, 0].abs() % 4, n[0, :, 1] % 6 - 3
    order = x.argsort(1)
    put = x.clone()
    put[:, order[0, :, 0], columns] = y[:4]
    put[x > 1] = 0
    return {
        "one index": (x[:, rows], x[..., n[0] % 6], x.index_select(1, rows), F.embedding(n.abs() % 4, x[0])),
        "adjacent": (x[:, rows, columns], x[rows[:, None] % 3, rows]),
        "apart": x[rows % 3, :, columns],
        "gather": (x.gather(1, order), x.gather(2, order[:2, :3, :2]), x.take_along_dim(order, 1)),
        "put": (put, x.index_put((rows % 3,), y, accumulate=True), x.index_add(1, rows, x[:, :4])),
        "scatter": (
            x.scatter(1, order[:, :2], x),
            x.scatter(1, order[:, :1], 5),
            x.scatter_add(1, order // 2, x),
        ),
        "scatter_reduce": x.scatter_reduce(1, order // 2, x * 2, "amax"),
        "one_hot": F.one_hot(rows, 4),
    }


def reductions(x, y, n):
    results = {
        name: (getattr(x, name)(), getattr(x, name)(1), getattr(x, name)(-1, keepdim=True))
        for name in ("sum", "mean", "prod", "amax", "amin", "argmax", "argmin", "var", "std")
    }
    return results | {
        "with positions": (*x.max(1), *n.min(-1, keepdim=True), x.max(), (x > 0).max()),
        "several axes": (
            x.sum((0, 2)),
            x.mean((1, 2), keepdim=True),
            *torch.var_mean(x, (0, 1), correction=0),
        ),
        "of other types": (n.sum(), (x > 0).sum(1), x.sum(dtype=torch.float64), x.sum().sum(0)),
        "truth": ((x > 1).any(), (x > -1).all(1), n.any((0, 1))),
        "norms": (x.norm(), x.norm(1, 1), F.normalize(x, dim=-1), x.logsumexp(1)),
        "scans": (x.cumsum(1), (x > 0).cumsum(-1), x.cumprod(0)),
        "softmax": (x.softmax(1), x.log_softmax(-1), x.half().softmax(-1, dtype=torch.float32)),
        "sorting": (*x.sort(1), *x.topk(2), *x.topk(2, 1, False), *n.sort(stable=True, descending=True)),
    }


def layers(x, y, n):
    matrix, heads = x[0], x.unflatten(-1, (2, 3)).transpose(1, 2)
    scale, attend = y[:4], F.scaled_dot_product_attention
    mask = (n[:, None, :, :4] > 0) | torch.eye(4, dtype=torch.bool, device=x.device)
    return {
        "products": (x @ y, x @ matrix.T, x.mT @ x, y @ y, torch.einsum("bij,kj->bki", x, matrix)),
        "with a bias": (F.linear(x, matrix, scale), torch.addmm(scale, matrix, matrix.T, beta=2, alpha=3)),
        "baddbmm": torch.baddbmm(scale, x, x.mT, beta=0),
        "layer_norm": (F.layer_norm(x, [6], y, y), F.layer_norm(x, [4, 6])),
        "rms_norm": (F.rms_norm(x, [6], y), F.rms_norm(x, [6], eps=0.1)),
        "group_norm": (F.group_norm(x, 2, scale, scale), F.group_norm(x, 4), F.instance_norm(x)),
        "batch_norm": (
            F.batch_norm(x, scale, scale.abs(), scale),
            F.batch_norm(x, None, None, training=True),
        ),
        "attention": (attend(heads, heads, heads), attend(heads[:, :, :2], heads, heads, is_causal=True)),
        "masks": (attend(heads, heads, heads, mask), attend(heads, heads, heads, matrix[:, :4], scale=0.3)),
        "grouped": attend(heads, heads[:, :1], heads[:, :1], enable_gqa=True),
        "other ranks": (attend(x, x, x), attend(matrix, matrix, matrix), attend(heads, heads[:1], heads[:1])),
        "five axes": attend(heads[:, None], heads[:, None], heads[:, None], mask[:, None]),
    }


def images(x, y, n):
    image = torch.cat([x, x * y], 1).unflatten(1, (1, -1)).repeat(1, 2, 1, 1).cumsum(1)
    filters = x.flatten()[:36].view(2, 2, 3, 3)
    grid = x[..., :4].unflatten(-1, (2, 2))
    results = {
        "conv": (
            F.conv2d(image, filters, y[:2], 2, 1),
            F.conv2d(image, filters[:, :1], None, 1, "same", 2, 2),
        ),
        "conv1d": F.conv1d(x, x[:2, :, :3], padding=1),
        "transposed": F.conv_transpose2d(image, filters, y[:2], 2, 1, 1),
        "max": (*F.max_pool2d(image, 3, 2, 1, ceil_mode=True, return_indices=True), F.max_pool2d(x, 2)),
        "average": [
            F.avg_pool2d(image, 3, 2, 1, ceil, pads) for ceil in (False, True) for pads in (False, True)
        ],
        "one axis": (F.max_pool1d(x, 2), F.avg_pool1d(x, 3, 1)),
        "adaptive": [F.adaptive_avg_pool2d(image, size) for size in (1, (4, 3), (5, 4))],
        "shuffle": F.pixel_shuffle(F.pixel_unshuffle(image, 2), 2) + 0,
        "columns": F.fold(F.unfold(image, 2), image.shape[2:], 2),
        "grid": [F.grid_sample(image, grid, mode, "border", False) for mode in ("bilinear", "bicubic")],
        "corners": F.interpolate(image, scale_factor=1.5, mode="bilinear", align_corners=True),
        "antialias": [F.interpolate(image, (3, 4), mode=m, antialias=True) for m in ("bilinear", "bicubic")],
    }
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic"):
        results[mode] = [
            F.interpolate(image, *how, mode) for how in ((None, 2.0), (None, 1.7), ((5, 9), None))
        ]
    return results


def triangles(x, y, n):
    matrix = x @ x.mT + torch.eye(4, device=x.device)
    factor, info = torch.linalg.cholesky_ex(matrix)
    solve = torch.linalg.solve_triangular
    return {
        "factors": (factor, info, torch.linalg.cholesky(matrix, upper=True)),
        "inverse": (torch.cholesky_inverse(factor), torch.cholesky_inverse(factor.mT, upper=True)),
        "solved": (torch.cholesky_solve(x, factor), solve(factor, x, upper=False)),
        "older names": (torch.cholesky(matrix), torch.triangular_solve(x, factor[0], False, True)),
        "from the right": solve(factor[0], x.mT, upper=False, left=False, unitriangular=True),
    }


def sized_by_data(x, y, n):
    chosen = x[x > 0]
    put = x.clone()
    put[n[..., 0] > 0] = y
    return {
        "mask": chosen * 2,
        "mean": chosen.mean(),
        "nonzero": n.nonzero(),
        "put": put,
        "item": x * n.max().item(),
    }


def corners(x, y, n):
    written = x * 2
    written.diagonal(-1, 2, 1).add_(1)
    edges = torch.tensor([0.0, 1.0, -2.5, math.inf, -math.inf, math.nan], device=x.device)
    large, small = torch.full((), 1e5, device=x.device), (x * 1e-3).half()
    return {
        "diagonals": (written, x.diagonal_scatter(x[:, 0, :4], 1, 1, 2)),
        "cropping pads": [F.pad(x, (-4, 5), mode) for mode in ("reflect", "replicate")],
        "all cropped": F.pad(x, (-6, 7), "replicate"),
        "floor of infinities": edges // edges[:, None],
        "a scalar beyond float16": (small * large, x.half() / large * 1e3),
        "beyond int64": n * 2**63,
        "an infinity in one window": F.adaptive_avg_pool2d(x.where(n != 0, math.inf), (3, 4)),
    }


def complex_numbers(x, y, n):
    z, w = torch.complex(x, y), torch.polar(y.abs(), y)
    window = torch.hann_window(8, device=x.device)
    spectrum = torch.stft(x.flatten(1), 8, 2, window=window, return_complex=True)
    fft = torch.fft
    return {
        "arithmetic": (
            z * w + 1j,
            z / w - x,
            2 / z,
            z * x,
            z**2,
            z**1.5,
            z.conj() * w,
            z.sgn(),
            z == z.flip(0),
        ),
        "functions": (z.abs(), z.angle(), z.exp(), z.log(), z.sqrt(), z.real, z.imag, x.cfloat()),
        "moves": (
            torch.cat([z, x], 1)[:, 1::2].mT,
            z.where(n > 0, 2j),
            F.pad(z, (1, 2)),
            z.roll(1, 2),
            z.sum(1),
        ),
        "pairs": torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (3, 2))) * w[:3]).flatten(-2),
        "products": (z @ z.mT, torch.einsum("bij,j->bi", z, w), F.linear(z, z[0], w[:4])),
        "transforms": [
            f(z, norm=norm) for f in (fft.fft, fft.ifft2, fft.irfft2, fft.hfft) for norm in (None, "ortho")
        ],
        "real transforms": (
            fft.rfft(x, 9),
            fft.rfftn(x, dim=(2, 1), norm="forward"),
            fft.fft2(x),
            fft.irfft(z, 7),
        ),
        "short-time": (spectrum, fft.fftshift(z, -1)),
    }


def searches(x, y, n):
    holed, ordered = x.where(n > -7, math.nan), y.sort().values
    return {
        "searchsorted": (
            torch.searchsorted(ordered, holed),
            torch.searchsorted(n.sort().values, n, right=True, out_int32=True),
            torch.searchsorted(y, 0.3, sorter=y.argsort()),
        ),
        "bucketize": [torch.bucketize(z, y.flatten().sort().values, right=True) for z in (holed, x[0, 0, 0])],
        "saved statistics": (
            torch.native_layer_norm(x, x.shape[1:], None, None, 0.1),
            torch.as_strided_copy(x + 1, (2, 2), (1, 3), 1),
        ),
        "running": (holed.cummax(2), n.cummin(1), x.logcumsumexp(0), y[0].cummax(0)),
        "medians": (
            x.median(),
            holed.median(2)[0],
            holed.nanmedian(1, keepdim=True)[0],
            x.median(1),
            holed.nanmedian(),
        ),
        "ranks": (x.kthvalue(2, 1), y[0].sort(), y[0].topk(1)),
        "nonzero_static": [torch.nonzero_static(n > 5, size=size) for size in (3, 40)],
        "distances": [torch.cdist(x, x[:, :3] + 1, p) for p in (0, 1, 2, 3, math.inf)] + [F.pdist(x[0])],
        "signs": (
            x.copysign(y),
            (x * 0).signbit(),
            x.hypot(y),
            holed.fmax(y),
            x.round(decimals=1),
            x.angle(),
        ),
    }


def segments(x, y, n):
    rows, places = x.flatten(0, 1), n.abs() % 4
    ids, offsets = places[0].flatten(), torch.tensor([0, 5, 5, 9], device=x.device)
    reductions = [(kind, own) for kind in ("sum", "prod", "mean", "amax", "amin") for own in (True, False)]
    return {
        "bags": [
            F.embedding_bag(ids, rows, offsets, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")
        ],
        "copies": (
            torch.view_copy(x, [-1]),
            torch.narrow_copy(x, 1, 1, 2),
            torch.permute_copy(x, [2, 0, 1]),
            torch.unbind_copy(x),
        ),
        "ldexp": x.ldexp(y),
        "norms of one element": (torch.linalg.vector_norm(x[..., :1], 2, -1), torch.pdist(rows[:, :1])),
        "weighted bags": F.embedding_bag(places[0], rows, mode="sum", per_sample_weights=x[0]),
        "scatter_reduce": [
            x.scatter_reduce(2, places, x * 2, kind, include_self=own) for kind, own in reductions
        ],
        "integer means": n.scatter_reduce(1, places, n + 3, "mean"),
        "index_reduce": [
            x.index_reduce(2, ids[:6], x * 2, kind, include_self=own) for kind, own in reductions[2:]
        ],
        "put": x.put(ids[:6], y, accumulate=True),
        "histc": (x.histc(5, -1, 1), x.histc(4), places.float().histc(4, 0, 3)),
        "repeats": y[:3].repeat_interleave(offsets[1:] - 4, output_size=7),
    }


def pools(x, y, n):
    image, volume = x.repeat(1, 1, 2).unsqueeze(1), x.unflatten(2, (2, 3)).unsqueeze(1)
    samples = x[:, :1, :3].sigmoid()
    return {
        "adaptive": (
            F.adaptive_max_pool1d(x, 4, return_indices=True),
            F.adaptive_max_pool2d(image, (3, 5), return_indices=True),
            F.adaptive_max_pool3d(volume, (3, 1, 2), return_indices=True),
        ),
        "fractional": (
            F.fractional_max_pool2d(image, 2, (3, 7), return_indices=True, _random_samples=samples[..., :2]),
            F.fractional_max_pool3d(volume, 1, (2, 1, 2), _random_samples=samples),
        ),
        "divisors": F.avg_pool2d(image, 3, 2, 1, ceil_mode=True, divisor_override=5),
        "bilinear": F.bilinear(x, x, x[:2].mT @ x[:2]),
    }


def operands(device, batch=3):
    x, y, n = torch.randn(batch, 4, 6), torch.randn(6), torch.randint(-9, 9, (batch, 4, 6))
    return x.to(device), y.to(device), n.to(device)


def assert_agree(actual, expected):
    failures = []
    for name in expected:
        try:
            torch.testing.assert_close(actual[name], expected[name], equal_nan=True, rtol=2e-5, atol=2e-5)
        except AssertionError as error:
            failures.append(f"{name}: {error}")
    assert not failures, "\n".join(failures)


FAMILIES = (
    pointwise,
    movement,
    indexing,
    reductions,
    layers,
    images,
    triangles,
    sized_by_data,
    corners,
    complex_numbers,
    searches,
    segments,
    pools,
)


@on_devices
@pytest.mark.parametrize("family", FAMILIES)
def test_agrees_with_eager(family, target):
    arguments = operands(target)
    assert_agree(compiled(family)(*arguments), family(*arguments))


@on_devices
@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [movement, indexing, reductions, layers, images, corners, searches, segments, pools]
)
def test_agrees_with_symbolic_sizes(family, target):
    function = compiled(family, dynamic=True)
    for batch in (3, 5, 5):
        arguments = operands(target, batch)
        assert_agree(function(*arguments), family(*arguments))


@on_devices
def test_unique_values_and_counts(target):
    def function(x, n):
        both = {"return_inverse": True, "return_counts": True}
        return {
            "unique": (n.unique(**both), x.unique(), (n[0] // 9).unique(dim=1, **both)),
            "consecutive": (
                (n // 5).unique_consecutive(**both),
                (n[0] // 9).unique_consecutive(dim=1, **both),
            ),
            "counts": (n.abs().flatten().bincount(), x[0, 0].repeat_interleave(n[0, 0].abs())),
        }

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(function)
        for _ in range(2):
            x, _, n = operands(target)
            assert_agree(fast(x.where(n > -7, math.nan), n), function(x.where(n > -7, math.nan), n))


def test_the_counts_of_unique_floats_are_integers():
    """PyTorch may trace them as floats, and then the operator is left to it."""
    x = torch.tensor([1.0, 2.0, 1.0])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        counts = compiled(lambda x: (x + 1).unique(return_counts=True)[1], fallback=True)(x)
    torch.testing.assert_close(counts, torch.tensor([2, 1]))


@on_devices
@pytest.mark.parametrize("dynamic", [False, True])
def test_complex_inputs_weights_and_outputs(dynamic, target):
    layer = torch.nn.Linear(4, 3, dtype=torch.complex64, device=target).requires_grad_(False)
    fast = compiled(layer, dynamic=dynamic)
    for rows in (5, 5, 6):
        z = torch.randn(4, rows, dtype=torch.complex64, device=target).mH
        torch.testing.assert_close(fast(z), layer(z))


def test_an_exported_program_has_complex_numbers_as_pairs():
    layer, z = torch.nn.Linear(4, 3, dtype=torch.complex64), torch.randn(5, 4, dtype=torch.complex64)
    program = ingot.compile(torch.export.export(layer, (z,)), "cpu")
    y = torch.from_dlpack(program.run({"input": torch.view_as_real(z)})["output_0"])
    torch.testing.assert_close(torch.view_as_complex(y), layer(z).detach())


def test_settings_keep_the_precision_of_float64():
    def function(x):
        small, row = x * 1e-3, x[0].abs()
        norms = F.layer_norm(small, [4], row, row), F.rms_norm(small, [4]), F.group_norm(small, 2, row, row)
        running = F.batch_norm(x, row, row * 1e-6)
        return F.hardsigmoid(x), F.scaled_dot_product_attention(x, x, x, scale=0.1), norms, running

    x = torch.randn(3, 4, dtype=torch.float64)
    torch.testing.assert_close(compiled(function)(x), function(x), rtol=1e-13, atol=1e-13)


def test_the_operators_of_particular_devices():
    def function(x, mask):
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return flash(x, x, x, is_causal=True), flash(x, x[:, :1], x[:, :1], attn_mask=mask, scale=0.3)

    x, mask = torch.randn(2, 2, 3, 8), torch.randn(3, 3).index_fill(0, torch.tensor(1), -math.inf)
    torch.testing.assert_close(compiled(function)(x, mask), function(x, mask), check_stride=True)


def test_rocms_batch_normalization():
    """Only ROCm has its kernel, so it is traced and never run."""
    x, (scale, shift, mean, variance) = torch.randn(2, 3, 4, 4), torch.rand(4, 3)

    def function(*operands):
        return torch.ops.aten.miopen_batch_norm(*operands, False, 0.1, 1e-3)[0]

    actual = compiled(function)(x, scale, shift, mean, variance)
    torch.testing.assert_close(actual, F.batch_norm(x, mean, variance, scale, shift, eps=1e-3))


@on_devices
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_size_may_round_a_scale_to_a_whole_one(target, dynamic):
    def function(x):
        forms = (1.1, "nearest"), (2.1, "nearest"), (1.1, "bilinear"), ((1.1, 2.0), "bilinear")
        return [F.interpolate(x, None, scale, mode) for scale, mode in forms]

    fast = compiled(function, dynamic=dynamic, fallback=target != "cpu")
    for side in (12, 6, 14):
        x = torch.randn(2, 3, side, side + 1, device=target)
        torch.testing.assert_close(fast(x), function(x), rtol=2e-5, atol=2e-5)


def test_forms_that_only_pytorch_gets_right_stay_there():
    def function(x, negated):
        rows = (x * 2)[1:]
        return {
            "offsets": (
                torch.as_strided_copy(rows, (2,), (1,), 30),
                rows.as_strided_scatter(x[0, 0, :2], (2,), (1,), 30),
            ),
            "negated": negated + 1,
            "fractions": torch.arange(-2.5, 4, 1.5, dtype=torch.int64),
            "whole steps": [torch.linspace(*ends, 50, dtype=torch.int64) for ends in ((0, -7), (0.5, 9.7))],
            "no keys": F.scaled_dot_product_attention(x, x[:, :0], x[:, :0]),
        }

    arguments = torch.randn(3, 4, 6), torch.randn(4, dtype=torch.complex64).conj().imag
    assert_agree(compiled(function, fallback=True)(*arguments), function(*arguments))
