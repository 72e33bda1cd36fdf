"""The modules of the package import each other without a cycle, even inside functions."""

import ast
import graphlib
from pathlib import Path

import ingot

PACKAGE = Path(ingot.__file__).parent
FILES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def imported_by(file):
    """`from package import module` depends on the module alone."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in FILES or name == "ingot._core" else node.module


def test_there_is_no_cycle():
    imports = {module: set(imported_by(file)) for module, file in FILES.items()}
    assert "ingot.migraphx._argument" in imports["ingot.migraphx._module"]
    graphlib.TopologicalSorter(imports).prepare()
