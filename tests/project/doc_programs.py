"""Extracts and runs the docs' programs: each page's Python blocks, joined in order."""

import re
import subprocess
import sys

BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read_programs(root):
    """Return the program of each page under `root` that has one, by relative path."""
    return {
        str(page.relative_to(root)): "\n\n".join(blocks)
        for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]
        if (blocks := BLOCK.findall(page.read_text(encoding="utf-8")))
    }


def run_program(program, directory):
    script = directory / "test_page.py"
    script.write_text(program, encoding="utf-8")
    runner = ["-m", "pytest", "-q", "-o", "trio_mode=true"] if "def test_" in program else []
    return subprocess.run(
        [sys.executable, *runner, script], cwd=directory, capture_output=True, text=True, timeout=60
    )
