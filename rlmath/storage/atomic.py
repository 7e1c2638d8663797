"""Writes that neither a crash nor a second writer can leave half done."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import filelock
from safetensors import SafetensorError

from rlmath.errors import UserError, first_line


def replace_file(file: Path, parts: Iterable[bytes]) -> None:
    """A reader finds the old file or the new one, and never half of either."""
    with _published_as(file) as partial, partial.open("wb") as output:
        output.writelines(parts)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which takes the name `path` only once it is whole."""
    with explain_failed_write(path), _published_as(path) as partial:
        partial.mkdir(parents=True)
        yield partial
        for file in files_in(partial):
            # safetensors makes its files private, whatever the umask. A hard link is another run's too.
            if file.stat().st_nlink == 1:
                file.chmod(partial.stat().st_mode & 0o666)


@contextmanager
def explain_failed_write(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot write {path}: {first_line(error)}. What was saved before is whole."
        ) from error


@contextmanager
def _published_as(path: Path) -> Iterator[Path]:
    """Yields a name for a file or a folder. What is written there reaches the disk before it is renamed."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    old = partial.with_suffix(".old")
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            sync(written)
        if path.is_dir() and partial.is_dir():
            # A rename cannot replace a folder that holds files.
            path.rename(old)
        partial.replace(path)
        sync(path.parent)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        _remove(old)
        _remove(partial)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def lock_folder(folder: Path, if_taken: str) -> AbstractContextManager[object]:
    """Makes the folder if need be, and keeps a second writer out of it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise UserError(if_taken) from error


def link_file(file: Path, copy: Path) -> None:
    """A hard link, which takes no room and outlives the original, or a copy where there can be no link."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.unlink(missing_ok=True)
    try:
        copy.hardlink_to(file.resolve())
    except OSError:
        shutil.copyfile(file, copy)


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


@contextmanager
def explain_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(f"The disk is full. Make room, and run again to resume {folder}.") from error


def discard_folder(folder: Path) -> None:
    """Renames first, so that a crash never leaves half a folder under a name that is trusted."""
    doomed = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def remove_leftovers(parent: Path) -> None:
    """Deletes what a crash left of unfinished writes. Only the holder of the folder's lock may call it."""
    for leftover in [*parent.glob(".*.partial"), *parent.glob(".*.old")]:
        _remove(leftover)
