"""The interpreters and import paths that benchmark processes run with."""

import compileall
import io
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from .instructions import create_callgrind_command

ROOT = Path(__file__).resolve().parents[1]
BUILD_VARIABLE = "PIPECLIENT_BENCHMARK_BUILD"  # Set by --build, for every process of the run.
RELEASE_COMMIT = "b82657e"
WORKING_TREE, PYTHON_314 = "working tree", "Python 3.14"
PYTHON_314_PATH = Path(sys.prefix, "py314", "bin", "python")


class EnvironmentUnavailable(Exception):
    """This machine lacks an environment's interpreter, commit or tool."""


@dataclass(frozen=True)
class Environment:
    python: str
    import_paths: tuple[Path, ...]
    launcher: tuple[str, ...] = ()  # the command that precedes `python`

    def get_variables(self):
        import_path = os.pathsep.join(map(str, self.import_paths))
        # An installed package has its bytecode, so ignore an inherited PYTHONDONTWRITEBYTECODE.
        return os.environ | {"PYTHONPATH": import_path, "PYTHONDONTWRITEBYTECODE": ""}


def export_release(directory, *paths, commit=RELEASE_COMMIT):
    """Extract `paths` of `commit` into `directory`."""
    command = ["git", "-C", ROOT, "archive", "--format=tar", "--end-of-options", commit, *paths]
    try:
        result = subprocess.run(command, capture_output=True)
    except FileNotFoundError:
        raise EnvironmentUnavailable(f"commit {commit} requires git") from None
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip()
        raise EnvironmentUnavailable(f"git cannot export commit {commit} ({reason})")
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        archive.extractall(directory, filter="data")


def create_working_tree_environment():
    return Environment(sys.executable, (Path(os.environ.get(BUILD_VARIABLE, ROOT / "src")), ROOT))


def create_release_environment(directory, commit=RELEASE_COMMIT):
    # The export omits benchmarks/, so both versions run the working tree's workloads.
    source_root = Path(mkdtemp(dir=directory))
    export_release(source_root, "src", "server_stub", commit=commit)
    return Environment(sys.executable, (source_root / "src", source_root, ROOT))


def create_python_314_environment():
    if not PYTHON_314_PATH.exists():
        raise EnvironmentUnavailable(
            "no Python 3.14 environment; install python3.14 and run `make bench-install`"
        )
    return Environment(str(PYTHON_314_PATH), (ROOT,))


def create_environment(name, directory):
    """`name` is `WORKING_TREE`, `PYTHON_314` or a commit, which is exported into `directory`."""
    if name == WORKING_TREE:
        return create_working_tree_environment()
    if name == PYTHON_314:
        return create_python_314_environment()
    return create_release_environment(directory, name)


def add_callgrind(environment, directory):
    if not shutil.which("valgrind"):
        raise EnvironmentUnavailable("counting instructions requires valgrind")
    for path in environment.import_paths:  # compiling under callgrind would take a minute
        for package in "pipeclient", "server_stub", "benchmarks":
            compileall.compile_dir(path / package, quiet=2)
    return replace(environment, launcher=create_callgrind_command(directory))
