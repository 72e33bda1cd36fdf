"""What the tests of ingot.migraphx share."""

import numpy as np

from ingot import migraphx


def parse(model, **options):
    return migraphx.parse_onnx_buffer(model.SerializeToString(), **options)


def pointer_to(array):
    strides = [stride // array.itemsize for stride in array.strides]
    shape = migraphx.shape(type="float_type", lens=list(array.shape), strides=strides)
    return migraphx.argument_from_pointer(shape, array.ctypes.data)


def run_with_buffers(program, inputs):
    """As scripts drive a program that was compiled with offload_copy=False."""
    params = {
        name: migraphx.allocate_gpu(shape)
        if "#output_" in name
        else migraphx.to_gpu(migraphx.argument(inputs[name]))
        for name, shape in program.get_parameter_shapes().items()
    }
    return [np.array(migraphx.from_gpu(result)) for result in program.run(params)]
