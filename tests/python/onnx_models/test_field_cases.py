import numpy as np
import onnx
import pytest

import ingot
from field_cases import CASES
from small_models import onnxruntime_outputs


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnxruntime(name, target, tmp_path):
    case = CASES[name]()
    expected = onnxruntime_outputs(case.model, case.inputs)
    path = tmp_path / "model.onnx"
    onnx.save(case.model, path, save_as_external_data=case.has_external_data, size_threshold=0)
    program = ingot.compile(path, target, precision=case.precision)

    # The first run is eager and the later ones may be replayed; each has its own outputs.
    for outputs in [program.run(case.inputs) for _ in range(3)]:
        assert list(outputs) == list(expected)
        for output, wanted in expected.items():
            got = np.asarray(outputs[output])
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), output
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol=case.rtol, atol=case.atol, err_msg=output)
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=output)
