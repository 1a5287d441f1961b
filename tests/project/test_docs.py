"""Each page's Python blocks, joined in order, are a program that runs."""

from pathlib import Path

import pytest
from doc_programs import read_programs, run_program

PROGRAMS = read_programs(Path(__file__).parents[2])


@pytest.mark.parametrize("page", PROGRAMS)
def test_the_examples_run(page, tmp_path):
    result = run_program(PROGRAMS[page], tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
