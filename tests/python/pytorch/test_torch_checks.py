"""Where PyTorch raises for a value or a size, Ingot does."""

import numpy as np
import pytest

import ingot
from torch_support import compiled, fresh_compiler, on_devices, torch  # noqa: F401

F = torch.nn.functional
Dim = torch.export.Dim
assert_close = torch.testing.assert_close


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def exported(function, x, y, *sizes, **keywords):
    return torch.export.export(Calling(function), (x, y), dynamic_shapes=sizes or None, **keywords)


def run(program, x, y):
    return torch.from_numpy(np.array(program.run({"x": x, "y": y})["output_0"]))


# Each takes a matrix of order 4 and one index, and comes with indices that it refuses.
INDEXED = {
    "one_hot": (lambda x, n: F.one_hot(n, 4), (-1, 4)),
    "one_hot of one class": (lambda x, n: F.one_hot(n, 1), (-1, 1)),
    "embedding": (lambda x, n: F.embedding(n, x), (-1, 4)),
    "embedding of one row": (lambda x, n: F.embedding(n, x[:1]), (-1, 1)),
    "embedding of equal rows": (lambda x, n: F.embedding(n, x[:1].expand(4, 4)), (-1, 4)),
    "index_select": (lambda x, n: x.index_select(1, n), (-1, 4)),
    "gather": (lambda x, n: x.gather(1, n[None]), (-1, 4)),
    "scatter": (lambda x, n: x.scatter(1, n[None], 2), (-1, 4)),
    "index": (lambda x, n: x[n], (-5, 4)),
    "take": (lambda x, n: x.take(n), (-17, 16)),
    "index_add": (lambda x, n: x.index_add(0, n, x[:1]), (-1, 4)),
    "index_copy": (lambda x, n: x.index_copy(0, n, x[:1]), (-1, 4)),
    "index_fill": (lambda x, n: x.index_fill(0, n, 2), (-5, 4)),
    "cross_entropy": (lambda x, n: F.cross_entropy(x[:1], n), (-1, 4)),
    "max_unpool": (
        lambda x, n: F.max_unpool2d(x[0, :2, None, None], torch.cat([n, n * 0])[:, None, None], 2),
        (-1, 4),
    ),
    "masked_scatter": (
        lambda x, n: x[0].masked_scatter(torch.arange(4, device=n.device) <= n, x[1, :2]),
        (2,),
    ),
    "floor_divide": (lambda x, n: 7 // (n - 1), (1,)),
    "remainder": (lambda x, n: n % (n - 1), (1,)),
}


@on_devices
@pytest.mark.parametrize("name", INDEXED)
def test_an_index_or_a_divisor_that_eager_mode_refuses(target, name):
    function, refused = INDEXED[name]
    x, good = torch.randn(4, 4), torch.tensor([0])
    fast, operands = compiled(function), (x.to(target), good.to(target))
    for bad in torch.tensor(refused)[:, None]:
        assert_close(fast(*operands).cpu(), function(x, good))
        with pytest.raises((RuntimeError, IndexError)):
            function(x, bad)
        with pytest.raises(ingot.InputError, match=r"out of range|by zero"):
            fast(operands[0], bad.to(target)).cpu()
            fast(*operands)  # A GPU's fault is raised by a later call.


BYTES, HALVES = torch.tensor([1, 200], dtype=torch.uint8), torch.tensor([1.0, -2.0], dtype=torch.half)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x, mask: x.clamp(max=300), BYTES),
        (lambda x, mask: torch.full_like(x, 300), BYTES),
        (lambda x, mask: x.new_full((3,), 300), BYTES),
        (lambda x, mask: x.add(x, alpha=300), BYTES),
        (lambda x, mask: F.pad(x, (1, 1), value=300), BYTES),
        (lambda x, mask: x.clone().fill_(300), BYTES),
        (lambda x, mask: x.index_fill(0, mask.long(), 300), BYTES),
        (lambda x, mask: x.long() ** -1, BYTES),
        (lambda x, mask: x.masked_fill(mask, -1e9), HALVES),
        (lambda x, mask: x.clone().masked_fill_(mask, -1e9), HALVES),
        (lambda x, mask: x.clip(min=-1e9), HALVES),
    ],
)
def test_a_scalar_that_eager_mode_refuses(function, x):
    mask, message = torch.tensor([True, False]), r"without overflow|negative integer powers"
    for each in (function, compiled(function, fallback=True)):
        with pytest.raises(RuntimeError, match=message):
            each(x, mask)
    with pytest.raises(ingot.UnsupportedError, match=message):
        ingot.compile(exported(function, x, mask), "cpu")


@on_devices
def test_scalars_that_eager_mode_wraps_or_widens(target):
    def function(x, y):
        whole = x + 300, x * 300, x < 300, torch.full_like(x, -1), x**-1.0
        return whole, y * 1e9, y > -1e9, y.masked_fill(y < 0, -torch.inf), F.softplus(y, threshold=1e9)

    x, y = BYTES.to(target), HALVES.to(target)
    assert_close(compiled(function)(x, y), function(x, y))


def test_a_scalar_that_varies_is_refused_once_it_does_not_fit():
    fast = compiled(lambda x, n: x.clamp(max=n), dynamic=True, fallback=True)
    for bound in (5, 255):
        assert_close(fast(BYTES, bound), BYTES.clamp(max=bound))
    with pytest.raises(RuntimeError, match="without overflow"):
        fast(BYTES, 256)


TAKING_A_SCALAR = {
    "clamp": lambda x, n: x.clamp(max=n),
    "full_like": torch.full_like,
    "masked_fill": lambda x, n: x.masked_fill(x > 1, n),
}


@pytest.mark.parametrize("name", TAKING_A_SCALAR)
def test_an_exported_size_is_refused_as_a_scalar_once_it_does_not_fit(name):
    def function(x, y):
        return TAKING_A_SCALAR[name](x, y.shape[0]) + y.shape[0]

    program = ingot.compile(exported(function, BYTES, torch.ones(5), None, {0: Dim.DYNAMIC}), "cpu")
    assert_close(run(program, BYTES, torch.ones(255)), function(BYTES, torch.ones(255)))
    with pytest.raises(ingot.InputError, match="without overflow"):
        run(program, BYTES, torch.ones(256))


@pytest.mark.parametrize("name", TAKING_A_SCALAR)
@pytest.mark.parametrize(
    ("x", "good", "bad"), [(BYTES, [3, 255], 256), (HALVES, [3.0, -np.inf, 65504.0], -1e9)]
)
def test_a_scalar_from_data_is_refused_once_it_does_not_fit(name, x, good, bad):
    def function(x, y):
        return TAKING_A_SCALAR[name](x, y.item())

    program = ingot.compile(exported(function, x, torch.tensor(good[0])), "cpu")
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for each in (function, lambda x, y: run(program, x, y), compiled(function)):
            for y in torch.tensor(good):
                assert_close(each(x, y), function(x, y), equal_nan=True)
            with pytest.raises(RuntimeError, match="without overflow"):
                each(x, torch.tensor(bad))


@pytest.mark.parametrize(
    ("shapes", "modes", "is_channels_last"),
    [
        ([(20,), (5,), (30,)], ("nearest", "nearest-exact", "linear"), False),
        (
            [(20, 21), (5, 6), (3, 30), (5, 140)],
            ("nearest", "nearest-exact", "bilinear", "bicubic", "antialias"),
            False,
        ),
        ([(20, 21), (5, 140)], ("nearest", "bilinear"), True),
        ([(12, 13, 14), (3, 12, 5)], ("nearest", "trilinear"), False),
        ([(12, 13, 14), (3, 12, 5)], ("nearest", "trilinear"), True),
    ],
)
def test_an_exported_scale_may_round_to_a_whole_one(shapes, modes, is_channels_last):
    def function(x, y):
        x = x.movedim(-1, 1) if is_channels_last else x
        resized = [
            F.interpolate(
                x, None, scale, mode.replace("antialias", "bilinear"), antialias=mode == "antialias"
            )
            for mode in modes
            for scale in ((1.1, 2.1) if mode == "nearest" else (1.1,))
        ]
        return torch.cat([each.flatten() for each in resized]) + y

    images = [torch.randn((1, *shape, 4) if is_channels_last else (1, 4, *shape)) for shape in shapes]
    y, free = torch.zeros(()), {axis + 2 - is_channels_last: Dim.AUTO for axis in range(len(shapes[0]))}
    program = ingot.compile(exported(function, images[0], y, free, None), "cpu", tune="none")
    for x in images:
        assert_close(run(program, x, y), function(x, y), rtol=1e-4, atol=1e-4)


def test_a_probability_past_one():
    fast, x = compiled(lambda x, y: F.binary_cross_entropy(x, y)), torch.rand(4)
    assert_close(fast(x, x), F.binary_cross_entropy(x, x))
    with pytest.raises(RuntimeError, match="input should be between 0 and 1"):
        fast(x + 1, x)


@on_devices
def test_compiled_factorizations(target):
    identity = torch.eye(2, device=target)
    factor = compiled(lambda a: torch.linalg.cholesky(a * 2))
    assert_close(factor(2 * identity), 2 * identity)
    with pytest.raises(torch.linalg.LinAlgError, match="order 2"):
        factor(torch.ones_like(identity) / 2)
    invert = compiled(lambda a: torch.cholesky_inverse(a))
    with pytest.raises(ingot.InputError, match="diagonal is zero"):
        invert(identity.flip(0))
    assert_close(invert(2 * identity), identity / 4)


def counted(x, y):
    count = y.item()
    torch._check(count >= 0)
    torch._check(count <= 2)
    return x[:count, :0]


def asserting(x, y):
    torch._assert_async(y >= 0, "y is {negative}")
    return x + 1


def asserting_in_a_branch(x, y):
    return torch.cond(y > -5, asserting, lambda x, y: x * 2, (x, y))


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (counted, 1, -1, ">= 0"),
        (counted, 2, 3, "<= 2"),
        (asserting, 1, -1, "y is {negative}"),
        (asserting_in_a_branch, -9, -1, "y is {negative}"),
        (lambda x, y: torch.linalg.cholesky(x * y), 4, -1, "not positive-definite"),
        (lambda x, y: F.one_hot(y, 3), 2, 3, "out of range"),
    ],
)
@on_devices
def test_an_exported_programs_assertions_are_saved_with_it(target, function, good, bad, message, tmp_path):
    x, good, bad = torch.eye(3), torch.tensor(good), torch.tensor(bad)
    original = ingot.compile(exported(function, x, good), target, tune="none")
    original.save(tmp_path / "program")
    for program in (original, ingot.load(tmp_path / "program")):
        for _ in range(2):
            with pytest.raises(ingot.InputError, match=message):
                run(program, x, bad)
            assert_close(run(program, x, good), function(x, good))


def branching(x, y):
    rows = x.shape[0]
    is_usual = rows % 3 == 1 and rows <= 16 and max(rows, y.shape[0]) != 10 and rows / 2 != 6.5
    return x * (2 if is_usual else 3) + y.sum()


def joined(x, y):
    return torch.cat([x, y])


ROWS = Dim("rows", min=3, max=8)


@pytest.mark.parametrize(
    ("function", "sizes", "traced", "good", "bad"),
    [
        (branching, (Dim.DYNAMIC,) * 2, (4, 5), [(7, 2), (16, 10)], [(19, 2), (5, 2), (4, 10), (13, 2)]),
        (joined, (ROWS, ROWS + 1), (4, 5), [(3, 4), (8, 9)], [(2, 3), (9, 10), (4, 6)]),
        (joined, (2 * ROWS + 1, 3 * ROWS), (9, 12), [(7, 9)], [(8, 9), (7, 12), (19, 27)]),
        (joined, (Dim.DYNAMIC,) * 2, (4, 5), [(1, 0), (900, 3)], []),
    ],
)
def test_an_exported_program_refuses_sizes_that_it_was_not_traced_for(
    function, sizes, traced, good, bad, tmp_path
):
    source = exported(function, *map(torch.randn, traced), *({0: size} for size in sizes))
    if function is branching:  # PyTorch cannot decompose a loaded program that has a derived Dim.
        torch.export.save(source, tmp_path / "source.pt2")
        source = torch.export.load(tmp_path / "source.pt2")
    ingot.compile(source, "cpu").save(tmp_path / "program")
    program = ingot.load(tmp_path / "program")
    for lengths in (*good, *bad, *good):
        x, y = map(torch.randn, lengths)
        if lengths in good:
            assert_close(run(program, x, y), function(x, y))
            continue
        with pytest.raises(ingot.InputError, match=r"exported for .*[xy]\.shape\[0\]"):
            run(program, x, y)


@pytest.mark.parametrize("is_strict", [False, True])
def test_guards_follow_nested_inputs_and_cost_no_step(is_strict):
    class Nested(torch.nn.Module):
        def forward(self, *pair, more):
            x, y = pair[1], more["y"]
            return (x * 2 if x.shape[0] % 2 else x) + (y.sum() if y.shape[0] % 2 else 0)

    x, y, free = torch.randn(5), torch.randn(3), {0: Dim.DYNAMIC}
    sizes = {"pair": (None, free), "more": {"y": free}}
    source = torch.export.export(Nested(), (7, x), {"more": {"y": y}}, dynamic_shapes=sizes, strict=is_strict)
    program = ingot.compile(source, "cpu")
    names = [each.name for each in program.inputs]
    steps = program.profile(dict(zip(names, (x, y), strict=True)))
    assert [step.kernel.partition(":")[0] for step in steps] == ["reduction", "loop"]
    for operands in ((x[:4], y), (x, y[:2])):
        with pytest.raises(ingot.InputError, match="% 2"):
            program.run(dict(zip(names, operands, strict=True)))
