"""FILE checks the file that it opened, and bounds the descriptors that it holds."""

import os
import sys

import pytest
from clients import collect_stream, expect_remote_error, open_test_client
from processes import run_server_process

import pipeclient
import server_stub
from pipeclient import ErrorCode
from server_stub import FILE


@pytest.mark.skipif(os.name != "posix", reason="creates symbolic links")
async def test_directory_replaced_by_a_link_after_resolution_is_refused(tmp_path, monkeypatch):
    directory, outside = tmp_path / "root" / "directory", tmp_path / "outside"
    for parent in (directory, outside):
        parent.mkdir(parents=True)
        (parent / "data").write_text(parent.name)
    server = server_stub.reference(files=directory.parent)
    resolve_path = os.path.realpath

    def resolve_then_replace(path, *, strict=False):
        resolved = resolve_path(path, strict=strict)
        if strict and resolved.endswith("data"):
            directory.rename(tmp_path / "moved")
            directory.symlink_to(outside)
        return resolved

    monkeypatch.setattr(os.path, "realpath", resolve_then_replace)
    async with open_test_client(server) as client:
        error = await expect_remote_error(collect_stream(client, b"directory/data", type=FILE))
    assert error.code == ErrorCode.BAD_REQUEST
    assert directory.is_symlink()


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
async def test_running_download_needs_no_new_descriptor(tmp_path):
    import resource

    (tmp_path / "data").write_bytes(bytes(size := 4 * 2**20))
    with run_server_process("127.0.0.1:0", "--files", str(tmp_path)) as (process, address):
        async with (
            pipeclient.connect(address) as client,
            client.stream(b"data", type=FILE) as items,
        ):
            sizes = [len((await anext(items)).body)]
            resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (3, 3))
            sizes += [len(item.body) async for item in items]
    assert sum(sizes) == size
