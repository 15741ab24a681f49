"""Atomic file writes and inter-process locks."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from selftrain.errors import InputError

PathLike = str | os.PathLike[str]


def expand_home(path: PathLike) -> Path:
    """Expand a leading ~. `Path.expanduser` would raise on a file named ~clips.csv."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def get_process_rank() -> str:
    """Return this process's rank, which keeps the temporary files of one run's ranks apart."""
    distributed = sys.modules.get("torch.distributed")  # scoring must not import torch
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return str(distributed.get_rank())
    return os.environ.get("RANK", "0")


@contextlib.contextmanager
def write_atomically(
    path: Path, backup_path: Path | None = None, *, permissions_from: Path | None = None
) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` once it is written and synced.

    An existing file is moved to `backup_path`, if provided.
    The new file gets the mode and group of `permissions_from`, by default `path`, if it exists.
    """
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a directory or a device. Pass the path of a regular file.")
    temporary_path = path.with_name(f".{path.name}.{get_process_rank()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.unlink(missing_ok=True)  # a stale one may have another mode
        permissions_source = permissions_from or path
        stat_result = permissions_source.stat() if permissions_source.exists() else None
        if stat_result is not None:
            temporary_path.touch(mode=0o600)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            if stat_result is not None:
                _copy_permissions(stat_result, temporary_path)
            os.fsync(file.fileno())
        if backup_path is not None and path.exists():
            path.replace(backup_path)
        temporary_path.replace(path)
    except OSError as error:
        raise InputError(
            f"{path} could not be written: {error.strerror or error}. The existing file is "
            "unchanged. Free disk space or choose another path."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def _copy_permissions(stat_result: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(stat_result.st_mode)
    if path.stat().st_gid != stat_result.st_gid:
        try:
            os.chown(path, -1, stat_result.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG  # the original group's permissions must not pass to another group
    with contextlib.suppress(PermissionError):  # FAT and some network mounts have no modes
        path.chmod(mode)


@contextlib.contextmanager
def acquire_lock(
    lock_path: Path, target_path: Path, operation: str, *, wait: bool = False
) -> Iterator[None]:
    """Hold `lock_path` to exclude another `operation`, such as "run", from `target_path`."""
    import filelock  # it imports asyncio, which would slow down --help

    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(lock_path).acquire(blocking=wait)
    except filelock.Timeout:
        raise InputError(
            f"Another {operation} is using {target_path}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        message = f"{target_path} cannot be written: {error.strerror}. Choose another path."
        raise InputError(message) from error
    with lock:
        yield
