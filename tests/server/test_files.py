"""The FILE route, which serves only the files under its directory."""

import os
import random
import sys

import pytest
from clients import collect_stream, expect_remote_error, open_test_client
from processes import run_server_process
from raw_peers import REQUEST, STREAM, open_raw_socket, pack_frame
from timeouts import wait_until

import pipeclient
import server_stub
from pipeclient import ErrorCode, Limits
from server_stub import FILE

pytestmark = pytest.mark.skipif(os.name != "posix", reason="makes links, pipes and odd names")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def directory(tmp_path):
    served_directory, outside_directory = tmp_path / "served", tmp_path / "served-not"
    (served_directory / "sub").mkdir(parents=True)
    (served_directory / "sub" / "file").write_bytes(b"inside")
    outside_directory.mkdir()
    (outside_directory / "secret").write_bytes(b"secret")
    os.mkfifo(served_directory / "pipe")
    for name, target in {
        "alias": "sub/file",
        "shortcut": served_directory / "sub",
        "leak": outside_directory / "secret",
        "out": "../served-not",
        "dangling": "../served-not/missing",
        "loop": "loop",
        "trick": "loop/../out/secret",
    }.items():
        (served_directory / name).symlink_to(target)
    return served_directory


@pytest.fixture
def server(directory):
    return server_stub.reference(files=directory)


async def download_file(client, name):
    return b"".join(await collect_stream(client, os.fsencode(name), type=FILE))


@pytest.mark.parametrize("size", [0, 1, 2**16, 3 * 2**20 + 1])
async def test_file_arrives_complete(size, directory, tcp_client):
    content = random.Random(size).randbytes(size)
    (directory / "data").write_bytes(content)
    assert await download_file(tcp_client, "data") == content


async def test_chunks_fit_a_clients_small_max_frame(server, directory):
    (directory / "data").write_bytes(content := bytes(range(256)) * 20)
    async with open_test_client(server, limits=Limits(max_frame=100)) as client:
        assert await download_file(client, "data") == content


@pytest.mark.parametrize(
    "name",
    [
        *[" a b ", "naïve 文件 🎉", "-rf", "~", "...", "..a", "a\\..\\b", "a\nb", "%2e%2e", "C:*?"],
        pytest.param("n" * 255, id="longest"),
        pytest.param(os.fsdecode(b"\xff\xfe"), id="not UTF-8", marks=linux_only),
    ],
)
async def test_any_name_that_the_file_system_allows_is_served(name, directory, client):
    (directory / name).write_bytes(b"content")
    assert await download_file(client, name) == b"content"


@pytest.mark.parametrize("name", ["sub/file", "./sub//file", "alias", "shortcut/file"])
async def test_paths_and_symlinks_inside_the_directory_are_followed(name, client):
    assert await download_file(client, name) == b"inside"


async def test_directory_may_itself_be_a_symlink(directory):
    async with open_test_client(server_stub.reference(files=directory / "shortcut")) as client:
        assert await download_file(client, "file") == b"inside"


@pytest.mark.parametrize(
    "name",
    ["../served-not/secret", "sub/../../served-not/secret", "{}", "leak", "out/secret", "trick"],
)
async def test_nothing_outside_the_directory_is_served(name, directory, client):
    error = await expect_remote_error(
        download_file(client, name.format(directory.parent / "served-not/secret"))
    )
    assert error.code == ErrorCode.BAD_REQUEST


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("missing", "no such file"),
        ("sub/file/under", "no such file"),
        ("sub", "a directory"),
        ("", "a directory"),
        ("..", "outside"),
        ("leak", "outside"),
        (
            "dangling",
            "outside",
        ),  # Otherwise a client could probe which files exist outside the directory.
        ("pipe", "not a regular file"),
        ("loop", "symbolic links"),
        ("a\0b", "not a file name"),
        pytest.param("n" * 256, "too long", id="long"),
        pytest.param("n/" * 50_000, "not a file name", id="deep"),
    ],
)
async def test_rejection_gives_the_reason_but_not_the_server_path(name, reason, directory, client):
    error = await expect_remote_error(download_file(client, name))
    assert error.code == ErrorCode.BAD_REQUEST
    assert reason in error.message
    assert str(directory) not in error.message


@pytest.mark.parametrize("delete_first", [False, True])
async def test_file_replaced_during_a_download_is_never_spliced(delete_first, directory, client):
    path, size, chunks = directory / "data", 3 * 2**20, []
    path.write_bytes(b"o" * size)
    async with client.stream(b"data", type=FILE) as items:
        # With no credit left the server is not reading, and a new file may get the same inode.
        await wait_until(lambda: client.statistics().bytes_received > 2**20)
        if delete_first:
            path.unlink()
        (directory / "new").write_bytes(b"n" * size)
        (directory / "new").replace(path)
        with pytest.raises(pipeclient.RemoteError, match="while it was being read"):
            async for item in items:
                chunks.append(item.body)
    assert set(b"".join(chunks)) == set(b"o")


async def test_files_are_disabled_by_default():
    async with open_test_client(server_stub.reference()) as client:
        assert (
            await expect_remote_error(download_file(client, "any"))
        ).code == ErrorCode.UNKNOWN_TYPE


@pytest.mark.parametrize("name", ["missing", "sub/file"])
def test_only_a_directory_can_be_served(name, directory):
    with pytest.raises(ValueError, match="not a directory"):
        server_stub.reference(files=directory / name)


@linux_only
async def test_unread_downloads_leave_descriptors_for_others(directory):
    import resource

    (directory / "large").write_bytes(bytes(2 * 2**20))
    with run_server_process("127.0.0.1:0", "--files", str(directory)) as (process, address):
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (100, 100))
        async with (
            pipeclient.connect(address) as client,
            open_raw_socket(address) as stalled_client,
        ):
            await stalled_client.exchange_hello()
            ids = set(range(1, 121))
            await stalled_client.send(
                *(pack_frame(REQUEST, n, b"large", flags=STREAM, type=FILE) for n in ids)
            )
            while ids:
                ids.discard((await stalled_client.read()).id)
            assert await download_file(client, "sub/file") == b"inside"
