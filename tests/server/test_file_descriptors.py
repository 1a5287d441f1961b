import errno
import os

from clients import collect_stream, expect_remote_error, open_test_client

import server_stub
from pipeclient import ErrorCode


async def test_download_without_a_descriptor_is_overloaded(tmp_path, monkeypatch):
    def fail_to_open(*args, **options):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    (tmp_path / "data").write_bytes(b"x")
    async with open_test_client(server_stub.reference(files=tmp_path)) as client:
        with monkeypatch.context() as patch:
            patch.setattr(os, "open", fail_to_open)
            error = await expect_remote_error(
                collect_stream(client, b"data", type=server_stub.FILE)
            )
    assert error.code == ErrorCode.OVERLOADED
