"""Writes a folder under another name and renames it at the end, so that it appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

_SUFFIX = ".hf-w8a8-partial"


@contextlib.contextmanager
def staged_folder(path: str | os.PathLike[str], source: str | os.PathLike[str] | None = None) -> Iterator[Path]:
    """An empty folder to fill, which becomes `path` if the block ends without an error and is removed otherwise.

    `path` must be new or empty, and apart from `source`, the folder that is being read. What a killed run left behind
    is removed by the next one for the same `path`.
    """
    target = Path(path).expanduser().resolve()
    holder = target.parent / f".{target.name}{_SUFFIX}"
    if source is not None and os.path.isdir(source):
        _check_apart(target, holder, Path(source).resolve())
    _check_is_free(target)
    if holder.is_symlink():
        raise FileExistsError(f"{holder} is a link, but is needed for the unfinished files. Remove it.")

    holder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(holder / "lock").acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"Another run is writing {target}. Wait for it, or name another folder.") from None
    try:
        with lock:
            folder = holder / "files"
            if folder.exists():
                shutil.rmtree(folder)
            folder.mkdir()
            yield folder
            _flush(folder)
            _check_is_free(target)
            if target.exists():
                shutil.copymode(target, folder)
                target.rmdir()
            folder.rename(target)
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def _check_apart(target: Path, holder: Path, source: Path) -> None:
    def is_within(inner: Path, outer: Path) -> bool:
        # Names are not enough: a bind mount or a file system that ignores case gives one folder several.
        return outer.exists() and any(each.exists() and each.samefile(outer) for each in (inner, *inner.parents))

    if is_within(target, source) or is_within(source, target) or is_within(source, holder):
        raise ValueError(f"The output {target} overlaps the source {source}. Name a new folder beside it.")


def _check_is_free(target: Path) -> None:
    if not target.exists():
        return
    if not target.is_dir() or any(target.iterdir()):
        raise FileExistsError(f"{target} exists and is not an empty folder. Remove it, or name a new folder.")
    if os.path.ismount(target) or target.samefile(os.curdir):
        raise FileExistsError(
            f"{target} is a mount point or the current folder, so it cannot be replaced. Name a new folder inside it."
        )


def _flush(folder: Path) -> None:
    """Some file systems report a full disk only now, and a power cut must not leave the name without the data."""
    for file in folder.rglob("*"):
        if file.is_file():
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
