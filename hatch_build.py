"""Compiles the modules that run for each request with mypyc, when a wheel is built.

The wheel is pure Python if there is no working C compiler, if `PIPECLIENT_PURE` is set, and for an
editable install. As a script, this compiles the packages in the working directory in place.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# None has a coroutine: mypyc's warn when they are cancelled, and trio's protection against Ctrl-C
# needs Python frames.
MODULE_PATTERNS = """
    pipeclient/message.py
    pipeclient/protocol/[a-z]*.py
    pipeclient/wire/buffer.py
    pipeclient/wire/codec_format.py
    pipeclient/wire/frames.py
    pipeclient/wire/ids.py
    pipeclient/wire/native.py
    pipeclient/wire/prefix.py
    pipeclient/client/bulk.py
    pipeclient/client/dispatcher.py
    pipeclient/reactor/asyncio_waiter.py
    pipeclient/reactor/socket_transport.py
    server_stub/actor.py
    server_stub/executor.py
    server_stub/request.py
    server_stub/routes.py
    server_stub/session.py
""".split()  # noqa: SIM905


class CompilationHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self._directory = tempfile.TemporaryDirectory()
        if version == "editable" or os.environ.get("PIPECLIENT_PURE"):
            return
        directory, root = Path(self._directory.name), Path(self.root)
        for package in (root / "src" / "pipeclient", root / "server_stub"):
            shutil.copytree(package, directory / package.name)
        if subprocess.run([sys.executable, root / "hatch_build.py"], cwd=directory).returncode:
            self.app.display_warning("pipeclient could not be compiled, so it is pure Python")
            return
        shutil.rmtree(directory / "build")
        for path in directory.rglob(f"*{EXTENSION_SUFFIXES[0]}"):
            build_data["force_include"][str(path)] = path.relative_to(directory).as_posix()
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version, build_data, artifact_path):
        self._directory.cleanup()


def compile_in_place():
    from mypyc.build import mypycify
    from setuptools import setup
    from setuptools.command.build_ext import build_ext

    class ParallelBuild(build_ext):
        """setuptools compiles the files of one extension in turn, and nearly all are in one."""

        def build_extensions(self):
            compile_files = self.compiler.compile

            def compile_in_parallel(sources, **options):
                with ThreadPoolExecutor(os.process_cpu_count()) as pool:
                    results = pool.map(lambda each: compile_files([each], **options), sources)
                    return [path for paths in results for path in paths]

            self.compiler.compile = compile_in_parallel
            super().build_extensions()

    paths = sorted(str(path) for pattern in MODULE_PATTERNS for path in Path().glob(pattern))
    extensions = mypycify(
        ["--follow-imports=silent", "--ignore-missing-imports", *paths],
        opt_level=os.environ.get("MYPYC_OPT_LEVEL", "2"),
        debug_level="0",
        group_name="pipeclient",
        multi_file=True,
    )
    setup(
        name="pipeclient",
        packages=[],
        ext_modules=extensions,
        cmdclass={"build_ext": ParallelBuild},
        script_args=["--quiet", "build_ext", "--inplace"],
    )


if __name__ == "__main__":
    compile_in_place()
