"""MIGraphX's package for ONNX's backend interface. Its modules need the package `onnx`."""
