"""The rules for the modules that mypyc compiles, which it does not check itself."""

import ast
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATTERNS = runpy.run_path(str(ROOT / "hatch_build.py"))["MODULE_PATTERNS"]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_compiled_module_has_no_coroutine(pattern):
    paths = [*ROOT.glob(pattern), *(ROOT / "src").glob(pattern)]
    assert paths
    for path in paths:
        nodes = ast.walk(ast.parse(path.read_bytes()))
        assert [node.name for node in nodes if isinstance(node, ast.AsyncFunctionDef)] == []
