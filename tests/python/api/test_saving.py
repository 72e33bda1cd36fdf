"""What every writer of files promises: the old permissions, and no draft left behind."""

import errno
import os
import signal
import stat
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ingot
from command_support import command, folder  # noqa: F401
from ingot import migraphx
from small_models import layer_input

WRITERS = {
    "program": "ingot.compile('layer.onnx', 'ref').save(path)",
    "onnx": "ingot.quantize('layer.onnx', 'fp16', target='ref').save(path)",
    "migraphx": "migraphx.save(migraphx.parse_onnx('layer.onnx'), path)",
    "argument": "migraphx.argument.save(migraphx.argument(np.zeros(50)), path)",
}
writers = pytest.mark.parametrize("writer", WRITERS)

# The system kills a process at the moment that a file of its passes the limit.
KILLED = """
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
"""

# A seccomp filter that answers openat(O_TMPFILE) as NFS does.
WITHOUT_NAMELESS_FILES = """
import ctypes, errno, struct
LOAD, IF_EQUAL, IF_SET, RETURN, OPENAT = 0x20, 0x15, 0x45, 0x06, 257
steps = [(LOAD, 0, 0, 0), (IF_EQUAL, 0, 3, OPENAT), (LOAD, 0, 0, 32),
         (IF_SET, 0, 1, os.O_TMPFILE & ~os.O_DIRECTORY),
         (RETURN, 0, 0, 0x50000 | errno.EOPNOTSUPP), (RETURN, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, NO_NEW_PRIVS, SECCOMP, word = ctypes.CDLL(None).prctl, 38, 22, ctypes.c_long
assert prctl(NO_NEW_PRIVS, word(1), word(0), word(0), word(0)) == 0
assert prctl(SECCOMP, word(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
"""


def write(writer, path):
    exec(WRITERS[writer], {"ingot": ingot, "migraphx": migraphx, "np": np, "path": path})


def in_process(script):
    preamble = (
        "import ingot, numpy as np, os, resource, signal\nfrom ingot import migraphx\npath = 'out/file'\n"
    )
    environment = os.environ | {"TMPDIR": os.path.abspath("out")}
    return subprocess.run([sys.executable, "-B", "-c", preamble + script], env=environment).returncode


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture
def old():
    path = Path("out/file")
    path.parent.mkdir()
    path.write_bytes(b"old")
    return path


@writers
@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_file_keeps_its_mode_and_its_link(writer, mode, old):
    old.chmod(mode)
    Path("link").symlink_to(old)
    write(writer, "link")
    assert (mode_of(old), Path("link").is_symlink()) == (mode, True)
    assert old.read_bytes() != b"old"


def test_the_command_keeps_a_mode():
    Path("y.npy").touch(0o600)
    command("run", "layer.onnx", "--ref", "-i", "x.npy", "--save", ".")
    assert (mode_of("y.npy"), np.load("y.npy").shape) == (0o600, (5, 3))


def test_a_new_file_follows_the_umask_and_a_link_to_nothing():
    Path("link").symlink_to("n" * 255)
    previous = os.umask(0o027)
    try:
        write("program", "link")
    finally:
        os.umask(previous)
    assert mode_of("n" * 255) == 0o640
    Path("cycle").symlink_to("cycle")
    with pytest.raises(ingot.FileError, match="'cycle': Too many levels"):
        write("program", "cycle")


def test_a_file_keeps_its_access_list(old):
    owner, user, group, mask, others = 1, 2, 4, 16, 32
    entries = [(owner, 6, -1), (user, 4, os.getuid()), (group, 0, -1), (mask, 4, -1), (others, 0, -1)]
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(old, "system.posix_acl_access", listed)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        pytest.skip("the file system has no access lists")
    write("program", old)
    assert os.getxattr(old, "system.posix_acl_access") == listed


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_a_file_keeps_its_owner_and_another_group_gains_nothing(old):
    os.chown(old, 1234, 5678)
    old.chmod(0o640)
    write("program", old)
    assert (old.stat().st_uid, old.stat().st_gid, mode_of(old)) == (1234, 5678, 0o640)
    old.parent.chmod(0o777)
    script = "program = ingot.load(path); os.chdir('out'); os.setgroups([]); os.setegid(99); os.seteuid(1234)"
    assert in_process(script + "; program.save('file'); os._exit(0)") == 0
    assert (old.stat().st_gid, mode_of(old)) == (99, 0o600)


@writers
def test_a_killed_save_leaves_the_old_file_and_nothing_else(writer, old):
    assert in_process(KILLED + WRITERS[writer]) == -signal.SIGXFSZ
    assert (list(old.parent.iterdir()), old.read_bytes()) == ([old], b"old")


def test_without_nameless_files_the_next_save_removes_a_private_draft(old):
    old.chmod(0o640)
    assert in_process(WITHOUT_NAMELESS_FILES + KILLED + WRITERS["program"]) == -signal.SIGXFSZ
    (draft,) = set(old.parent.iterdir()) - {old}
    assert (mode_of(draft), old.read_bytes()) == (0o600, b"old")
    # Writers that are alive must leave each other's drafts alone.
    racing = """
from concurrent.futures import ThreadPoolExecutor
program = ingot.compile('layer.onnx', 'ref')
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda _: (program.save(path), ingot.load(path)), range(100)))
"""
    assert in_process(WITHOUT_NAMELESS_FILES + racing) == 0
    assert (list(old.parent.iterdir()), mode_of(old)) == ([old], 0o640)
    assert ingot.load(old).run({"x": layer_input()})["y"].shape == (5, 3)
