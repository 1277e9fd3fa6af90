"""Writes reports to streams and files that may be closed, broken or on a full disk."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from tritonkit.compiler.errors import TritonkitError


def _write_stream(stream: Any, text: str) -> bool:
    """Write and flush `text`, and return whether that succeeded."""
    try:
        stream.write(text)
        stream.flush()
    except (OSError, ValueError, AttributeError):
        return False
    return True


def print_diagnostic(text: str) -> None:
    """Print `text` to standard error, or to standard output if that fails."""
    _write_stream(sys.stdout, "")
    if not _write_stream(sys.stderr, text + "\n"):
        _write_stream(sys.stdout, text + "\n")


def discard_broken_streams() -> None:
    """Set each unwritable standard stream to None. Python's flush at exit would fail and change the status to 120."""
    for name in ("stdout", "stderr"):
        if not _write_stream(getattr(sys, name), ""):
            setattr(sys, name, None)


def is_regular_path(path: str) -> bool:
    """Return False if `path` is a pipe or a device, which cannot be rewritten."""
    return os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)


def write_report(path: str, text: str, flag: str = "--report") -> None:
    """Write `text` to `path`, which `flag` named. If the disk is full, the file keeps its previous contents."""
    try:
        if not is_regular_path(path):
            Path(path).write_text(text, encoding="utf-8")
            return
        data = text.encode()
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            old_size = os.fstat(file.fileno()).st_size
            try:
                os.posix_fallocate(file.fileno(), 0, len(data))
            except OSError:
                with contextlib.suppress(OSError):
                    file.truncate(old_size)
                raise
            file.write(data)
            file.truncate()
    except OSError as error:
        raise TritonkitError(f"cannot write {path!r} ({error.strerror}): choose another {flag}") from None
