"""Python stacks. They are captured as code objects and bytecode offsets, and resolved to lines only for a finding."""

import functools
import importlib.util
import itertools
import os
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from tritonkit.compiler.findings.records import Frame

type RawStack = list[Any]
"""The code object and then the bytecode offset of each frame. Unlike frame objects, these keep no variable alive."""

type CallSite = tuple[str, int, str]
"""The fields of a `Frame`, which are cheaper to capture as a tuple."""

_MAX_DEPTH = 48
_MAX_CALL_SITES = 1 << 16
_ROOT_DIRECTORY = Path(__file__).parents[2]

_call_sites: dict[tuple[int, int], tuple[CallSite, CodeType]] = {}
"""Keyed by the id of a code object, which the entry keeps alive, and a bytecode offset. Both `f_lineno` and the hash
of a code object take time linear in its length, and Inductor generates functions of thousands of lines."""


def _find_package_directories(*names: str) -> tuple[str, ...]:
    specs = map(importlib.util.find_spec, names)
    return tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec and spec.origin)


@functools.cache
def _get_runner_directories() -> tuple[str, ...]:
    """Return the directories of the code that runs a script or a test."""
    return (f"{_ROOT_DIRECTORY / 'tools' / 'cli'}{os.sep}", *_find_package_directories("_pytest"))


@functools.cache
def is_library_file(file: str) -> bool:
    """Return whether `file` belongs to torch, Triton, tritonkit or the standard library."""
    own_directories = (f"{_ROOT_DIRECTORY / name}{os.sep}" for name in ("compiler", "tools"))
    if file.startswith(("<frozen ", *own_directories, *_find_package_directories("torch", "triton", "wrapt"))):
        return True
    return file.startswith(sysconfig.get_path("stdlib") + os.sep) and "-packages" not in file


def capture_stack(frame: FrameType | None) -> RawStack:
    """Return the stack that ends in `frame`, innermost first."""
    stack: RawStack = []
    for _ in range(_MAX_DEPTH):
        if frame is None:
            break
        stack += frame.f_code, frame.f_lasti
        frame = frame.f_back
    return stack


def find_call_site(skipped_count: int = 0) -> CallSite | None:
    """Return the innermost frame outside the library files. Autograd's worker threads may have none."""
    frame: FrameType | None = sys._getframe(skipped_count).f_back
    while frame:
        if not is_library_file((code := frame.f_code).co_filename):
            if not (entry := _call_sites.get(key := (id(code), frame.f_lasti))):
                if len(_call_sites) >= _MAX_CALL_SITES:
                    _call_sites.clear()
                entry = _call_sites[key] = (code.co_filename, frame.f_lineno, code.co_name), code
            return entry[0]
        frame = frame.f_back
    return None


def _find_line(code: CodeType, offset: int) -> int:
    return next((line for start, end, line in code.co_lines() if start <= offset < end and line), code.co_firstlineno)


def resolve_stack(stack: RawStack) -> tuple[Frame, ...]:
    """Return the user's frames of `stack`, up to the code that runs the script or the test."""
    frames = []
    for code, offset in itertools.batched(stack, 2):
        if (file := code.co_filename).startswith(_get_runner_directories()):
            break
        if not is_library_file(file):
            frames.append(Frame(file, _find_line(code, offset), code.co_name))
    return tuple(frames)
