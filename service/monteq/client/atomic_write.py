"""Atomic file replacement."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` on success, so that no reader sees part of it."""
    if not (directory := Path(path).parent).is_dir():  # or the error would name temporary_path
        raise FileNotFoundError(f"directory {directory} does not exist")
    temporary_path = Path(f"{os.fspath(path)}.{os.getpid()}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
