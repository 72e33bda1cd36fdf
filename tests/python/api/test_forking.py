import multiprocessing

import pytest

import ingot
from small_models import assert_layer_output, layer, layer_input


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_both_sides_of_a_fork_run_on_several_threads():
    program = ingot.compile(layer(), "cpu", threads=2)
    x = layer_input(100_000)

    def check():
        assert_layer_output(program.run({"x": x})["y"], x)

    check()
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    check()
