import functools
import importlib.util

import pytest

import ingot

USUAL_TARGETS = ("ref", "cpu", "sim", "cuda")
TARGETS = (*USUAL_TARGETS, "hip")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--frameworks", action="store_true", help="fail, rather than skip, without PyTorch or Ray"
    )
    parser.addoption("--update-snapshots", action="store_true", help="rewrite the files of tests/snapshots")
    parser.addoption(
        "--targets", default=",".join(USUAL_TARGETS), help="the targets to test on (default: %(default)s)"
    )


def chosen_targets(config):
    return config.getoption("--targets").split(",")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes long or downloads a model; runs only with --slow")
    if unknown := sorted(set(chosen_targets(config)) - set(TARGETS)):
        raise pytest.UsageError(f"--targets has {', '.join(unknown)}, but takes any of {', '.join(TARGETS)}")
    for name in ("torch", "ray"):
        if config.getoption("--frameworks") and importlib.util.find_spec(name) is None:
            raise pytest.UsageError(f"--frameworks needs {name}, which is not installed")


def pytest_collection_modifyitems(config, items):
    """Drops the tests of targets that were not chosen, and skips slow ones and those of absent targets."""
    others = set(TARGETS) - set(chosen_targets(config))
    kept, dropped = [], []
    for item in items:
        target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
        (dropped if target in others else kept).append(item)
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: pass --slow to run it"))
        elif target in chosen_targets(config) and (reason := why_absent(target)):
            item.add_marker(pytest.mark.skip(reason=reason))
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@functools.cache
def why_absent(target):
    try:
        ingot.describe_target(target)
    except (ingot.DeviceError, ingot.OptionError) as error:  # Only test builds know the name "sim".
        return f"no {target} target: {error}"
    return None


@pytest.fixture(params=TARGETS)
def target(request):
    """Each target in turn. For fewer: @pytest.mark.parametrize("target", [...], indirect=True)."""
    return request.param


@pytest.fixture
def gpu(target):
    """MIGraphX's target "gpu", pointed at `target`."""
    from ingot import migraphx

    migraphx.set_gpu_target(target)
    yield migraphx.get_target("gpu")
    migraphx.set_gpu_target(None)
