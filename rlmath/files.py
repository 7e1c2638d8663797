"""Replaces a file whole, with no need of a lock. Internal."""

import os
from collections.abc import Iterable
from pathlib import Path


def replace_file(file: Path, parts: Iterable[bytes]) -> None:
    """A reader finds the old file or the new one, and never half of either."""
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as output:
            output.writelines(parts)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
