import os

import pytest

from benchmarks.environments import (
    EnvironmentUnavailable,
    create_release_environment,
    export_release,
)


@pytest.fixture(scope="session")
def release_environment(tmp_path_factory):
    """Imports the released commit. If git lacks it, the test skips, or fails when CI is set."""
    try:
        return create_release_environment(tmp_path_factory.mktemp("release"))
    except EnvironmentUnavailable as error:
        reason = f"{error}: fetch the full history"
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def release_docs_root(release_environment, tmp_path_factory):
    """A directory with the released commit's README.md and docs/."""
    export_release(directory := tmp_path_factory.mktemp("release_docs"), "README.md", "docs")
    return directory
