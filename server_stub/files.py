"""File reads that are confined to one root directory."""

import contextlib
import errno
import os
import stat
import sys
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from pipeclient.errors import ErrorCode, RemoteError

_CHUNK_BYTES: Final = 64 * 1024
_MAX_NAME_LENGTH: Final = 32_768
_MAX_IDLE_DESCRIPTORS: Final = 32
_EXHAUSTION_ERRORS: Final = (errno.EMFILE, errno.ENFILE)

#: The descriptors of the downloads that are between two chunks, least recently read first. Threads
#: share it without a lock: the thread that pops a descriptor owns it.
type IdleDescriptors = OrderedDict[object, int]


def read_file(root: Path, name: bytes, max_chunk: int, idle: IdleDescriptors) -> Iterator[bytes]:
    """Yield the file's bytes. `root` is resolved; links are followed while they stay under it."""
    try:
        yield from _read_chunks(root, _resolve_path(root, name), min(_CHUNK_BYTES, max_chunk), idle)
    except (OSError, ValueError) as error:
        is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        reason = "no such file" if is_missing else getattr(error, "strerror", None) or error
        display_name = name[:300].decode(errors="replace")
        is_exhausted = getattr(error, "errno", None) in _EXHAUSTION_ERRORS
        code = ErrorCode.OVERLOADED if is_exhausted else ErrorCode.BAD_REQUEST
        raise RemoteError(code, f"{display_name!r}: {reason}") from None


def _resolve_path(root: Path, name: bytes) -> Path:
    if len(name) > _MAX_NAME_LENGTH or b"\0" in name:
        raise ValueError("it is not a file name")
    relative = Path(os.fsdecode(name))
    # Non-strict first, so that errors do not reveal what exists outside `root`. That mode stops
    # at a symlink loop, so only the strict result can be trusted.
    for strict in (False, True):
        path = Path(os.path.realpath(root / relative, strict=strict))
        if relative.anchor or ".." in relative.parts or not path.is_relative_to(root):
            raise ValueError("it is outside the served directory")
    return path


def _read_chunks(root: Path, path: Path, size: int, idle: IdleDescriptors) -> Iterator[bytes]:
    _validate_regular_file(path.lstat())  # Opening a device or a pipe can have side effects.
    key, offset = object(), 0
    descriptor: int | None = _open_beneath(root, path)
    try:
        assert descriptor is not None
        _validate_regular_file(initial_status := os.fstat(descriptor))
        while True:
            os.lseek(descriptor, offset, os.SEEK_SET)
            chunk = os.read(descriptor, size)
            if _get_file_fingerprint(os.fstat(descriptor)) != _get_file_fingerprint(initial_status):
                raise ValueError("it changed while it was being read")
            if not chunk:
                return
            offset += len(chunk)
            idle[key], descriptor = descriptor, None
            if len(idle) > _MAX_IDLE_DESCRIPTORS:  # Unread streams must not exhaust descriptors.
                _close_oldest_descriptor(idle)
            yield chunk
            if (descriptor := idle.pop(key, None)) is None:
                descriptor = _reopen_file(root, path, idle)
    finally:
        if (descriptor := idle.pop(key, descriptor)) is not None:
            os.close(descriptor)


def _reopen_file(root: Path, path: Path, idle: IdleDescriptors) -> int:
    """Reopen an evicted download's file, closing idle descriptors on EMFILE or ENFILE."""
    while True:
        try:
            return _open_beneath(root, path)
        except OSError as error:
            if error.errno not in _EXHAUSTION_ERRORS or not idle:
                raise
        _close_oldest_descriptor(idle)


def _close_oldest_descriptor(idle: IdleDescriptors) -> None:
    with contextlib.suppress(KeyError):
        os.close(idle.popitem(last=False)[1])


if sys.platform == "win32":
    import ctypes
    import msvcrt

    def _open_beneath(root: Path, path: Path) -> int:
        """Open `path`, and verify that the handle's final path is under `root`."""
        descriptor = os.open(path, os.O_RDONLY | os.O_BINARY)
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        buffer = ctypes.create_unicode_buffer(_MAX_NAME_LENGTH)
        ctypes.windll.kernel32.GetFinalPathNameByHandleW(handle, buffer, len(buffer), 0)
        if not _strip_prefix(buffer.value).is_relative_to(_strip_prefix(str(root))):
            os.close(descriptor)
            raise ValueError("it is outside the served directory")
        return descriptor

    def _strip_prefix(path: str) -> Path:
        return Path(path.replace("\\\\?\\UNC\\", "\\\\", 1).removeprefix("\\\\?\\"))

else:
    # With O_PATH or O_SEARCH, a directory need not be readable.
    _SEARCH: Final = getattr(os, "O_PATH", getattr(os, "O_SEARCH", os.O_RDONLY))

    def _open_beneath(root: Path, path: Path) -> int:
        """Open each component of the resolved `path` from its parent, and follow no link."""
        *directories, name = root, *path.relative_to(root).parts
        parent = None
        try:
            for directory in directories:
                child = os.open(directory, _SEARCH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
                if parent is not None:
                    os.close(parent)
                parent = child
            # O_NONBLOCK, in case it has become a pipe.
            return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        finally:
            if parent is not None:
                os.close(parent)


def _validate_regular_file(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise ValueError("it is a directory")
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("not a regular file")


def _get_file_fingerprint(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_nlink > 0
