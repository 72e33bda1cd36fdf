"""Each row of the table of options, through each front end. A saved program shows what arrived."""

import ctypes
import inspect
import io
import os
from pathlib import Path

import onnxruntime
import pytest

import ingot
from command_support import command, folder  # noqa: F401
from ingot import _core

# A value that is not the default: in Python, as text, and as flags.
SAMPLES = {
    "target": ("cpu", "cpu", "--target cpu"),
    "device": (1, "1", "--device 1"),
    "threads": (3, "3", "--threads 3"),
    "precision": ("bf16", "bf16", "--precision bf16"),
    "keep_float": (["*a*", "*"], "*a*, *", "--keep-float *a* --keep-float *"),
    "io_types": ({"x": "float16"}, "x=float16", "--io-type x=float16"),
    "outputs": (["product", "y"], "product,y", "--output product --output y"),
    "state": ({"x": "x"}, "x=x", "--state x=x"),
    "shapes": ({"x": [2, 4], "batch": 2}, "x=2x4,batch=2", "--shape x=2,4 --shape batch=2"),
    "batch_buckets": ([1, 4, 16], "1,4,16", "--batch-buckets 1,4 --batch-buckets 16"),
    "tune": ("none", "none", "--tune none"),
    "kernels": (["portable", "vendor"], "portable,vendor", "--kernels portable,vendor"),
    "replay": ("straight", "straight", "--replay straight"),
    "verify_replay": (0.25, "0.25", "--verify-replay 0.25"),
    "coalesce_io": (False, "false", "--coalesce-io false"),
    "memory_limit": (1 << 40, "1099511627776", "--memory-limit 1099511627776"),
    "seed": (2**64 - 1, "18446744073709551615", "--seed 18446744073709551615"),
    "dump": (Path("dumps"), "dumps", "--dump dumps"),
}
C_LIBRARY = Path(ingot.__file__).parents[2] / "capi" / "libingot_c.so"


def options_in(program):
    """The encoded options of a saved program, by name."""
    file = io.BytesIO(program[56:])

    def integer():
        return int.from_bytes(file.read(8), "little")

    return {file.read(integer()).decode(): file.read(integer()) for _ in range(integer())}


def from_python(**options):
    return ingot.compile("layer.onnx", **{"target": "ref"} | options).serialize()


def from_command(flags):
    command(
        "compile", "layer.onnx", *([] if "--target" in flags else ["--ref"]), *flags.split(), "-o", "saved"
    )
    return Path("saved").read_bytes()


def from_c(**options):
    if not C_LIBRARY.exists():
        pytest.skip("there is no build folder")
    library = ctypes.CDLL(os.fspath(C_LIBRARY))
    library.ingot_compile.restype = ctypes.c_void_p
    library.ingot_error_text.restype = ctypes.c_char_p
    words = [word.encode() for pair in ({"target": "ref"} | options).items() for word in pair]
    pairs, count = (ctypes.c_char_p * len(words))(*words), ctypes.c_size_t(len(words) // 2)
    program = ctypes.c_void_p()
    if error := ctypes.c_void_p(library.ingot_compile(b"layer.onnx", pairs, count, ctypes.byref(program))):
        message = library.ingot_error_text(error).decode()
        library.ingot_error_free(error)
        raise ingot.OptionError(message)
    library.ingot_save(program, b"saved")
    library.ingot_program_free(program)
    return Path("saved").read_bytes()


def from_onnxruntime(**options):
    settings = onnxruntime.SessionOptions()
    ingot.ort.add_provider(settings, {"target": "ref", "cache_dir": "cached"} | options)
    onnxruntime.InferenceSession("layer.onnx", settings, enable_fallback=False)
    [file] = Path("cached").iterdir()
    return file.read_bytes()


def test_the_signature_and_the_manual_have_the_tables_options():
    names = _core.option_names()
    assert list(SAMPLES) == names
    parameters = inspect.signature(ingot.compile).parameters
    assert set(parameters) == {*names, "model", "calibration", "max_error", "metric"}
    assert [name for name in names if f" {name}: " not in ingot.compile.__doc__] == []
    defaults = _core.compile("layer.onnx", {"target": "ref"}).serialize()
    assert options_in(from_python()) == options_in(defaults)


@pytest.mark.parametrize("front_end", ["python", "command", "c", "onnxruntime"])
@pytest.mark.parametrize("name", SAMPLES)
def test_an_option_arrives(name, front_end):
    value, text, flags = SAMPLES[name]
    if front_end == "onnxruntime" and name in ("io_types", "outputs", "state"):
        with pytest.raises(ingot.OptionError, match=f"no option '{name}'"):
            from_onnxruntime(**{name: text})
        return
    program = {
        "python": lambda: ingot.load(from_python(**{name: value})).serialize(),
        "command": lambda: from_command(flags),
        "c": lambda: from_c(**{name: text}),
        "onnxruntime": lambda: from_onnxruntime(**{name: text}),
    }[front_end]()
    assert any(Path("dumps").rglob("*.txt")) == (name == "dump")
    found, defaults = options_in(program), options_in(from_python())
    assert found == options_in(from_python(**{name: value}))
    changed = {key for key in found if found[key] != defaults.get(key)}
    assert changed == {"shapes": {"input_shapes", "symbol_sizes"}, "dump": set()}.get(name, {name})


def test_the_options_of_format_1_are_written_as_they_were():
    file = Path(__file__).with_name("format1.ingot")
    assert options_in(ingot.load(file).serialize()).items() >= options_in(file.read_bytes()).items()


@pytest.mark.parametrize(
    ("name", "value"),
    [("device", -1), ("threads", 0), ("threads", 4097), ("memory_limit", 0), ("verify_replay", -1)],
)
def test_a_number_out_of_range_is_refused_everywhere(name, value):
    for compile_with, given in (from_python, value), (from_c, str(value)), (from_onnxruntime, str(value)):
        with pytest.raises(ingot.OptionError, match=f"{name} (is|has) '?{value}"):
            compile_with(**{name: given})
    flag = "--" + name.replace("_", "-")
    assert f"{flag} has '{value}'" in command("compile", "layer.onnx", flag, str(value), status=2)


def test_a_tolerance_may_be_a_flag_but_for_the_command():
    def tolerance(program):
        return options_in(program)["verify_replay"]

    off, exact, one = (tolerance(from_python(verify_replay=value)) for value in (False, True, 1.0))
    assert len({off, exact, one}) == 3
    assert [tolerance(from_c(verify_replay=text)) for text in ("0", "1", "1.0")] == [off, exact, one]
    assert [tolerance(from_command(f"--verify-replay {text}")) for text in ("0", "1")] == [exact, one]
