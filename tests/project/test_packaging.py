"""Installation of the project from a Git URL."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

PROGRAM = """
import trio, pipeclient, server_stub

async def main():
    async with server_stub.reference().listen() as address, pipeclient.connect(address) as client:
        reply = await client.call(b"installed")
    print(reply.body.decode(), pipeclient.__file__, server_stub.__file__)

trio.run(main)
"""


def test_an_install_from_a_git_url_runs_outside_the_checkout(tmp_path):
    repo, site = tmp_path / "repo", tmp_path / "site"
    for directory in ("src", "server_stub"):
        shutil.copytree(
            ROOT / directory, repo / directory, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE", "hatch_build.py"):
        shutil.copy(ROOT / name, repo)
    git = ["git", "-C", repo, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run(
        [*pip, "--target", site, f"git+{repo.as_uri()}"],
        check=True,
    )

    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
    )

    assert output.decode().split() == [
        "installed",
        str(site / "pipeclient" / "__init__.py"),
        str(site / "server_stub" / "__init__.py"),
    ]
    assert {path.parent.name for path in site.glob("*/py.typed")} == {"pipeclient", "server_stub"}
