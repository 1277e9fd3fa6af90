"""Lowers a kernel to the LLVM dialect, and attributes each instruction to the TTGIR op that it implements.

Each op of a copy of the kernel is labeled: its source location has the file name `_LABEL_FILE_NAME`, and its line
number is the op's 1-based index in walk order. LLVM has not optimized the result, so no loop is unrolled.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from triton._C.libtriton import llvm
from triton.compiler.compiler import make_backend

from tritonkit.compiler.compat import mlir
from tritonkit.compiler.compat.caching import DiskCacheEntry
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.ir.locations import get_source_lines
from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.ir.printer import to_text

_LABEL_FILE_NAME = "op"
_INSTRUCTION_WITH_LOCATION = re.compile(r"^ +(.*) loc\((#loc\d*)\)$", re.MULTILINE)
_LOCATION_ALIAS = re.compile(r"^(#loc\d*) = (.*)$", re.MULTILINE)


class _LoweringFinished(Exception):
    """Ends Triton's `llir` stage before it translates the module to LLVM IR."""


def _raise_lowering_finished(*_: Any) -> None:
    raise _LoweringFinished


def _create_lowering_backend(target: Any) -> Any:
    """Return a backend whose `llir` stage raises `_LoweringFinished` in place of running LLVM.

    Its `make_llir` is a copy with other globals, so compilations on other threads are unaffected.
    """
    backend = make_backend(target)
    function = getattr(backend.make_llir, "__func__", backend.make_llir)  # AMD's is a static method.
    replaced_llvm = SimpleNamespace(**vars(llvm) | {"to_module": _raise_lowering_finished})
    copy = FunctionType(function.__code__, function.__globals__ | {"llvm": replaced_llvm}, closure=function.__closure__)
    backend.make_llir = copy if function is backend.make_llir else MethodType(copy, backend)
    return backend


def _lower_with_labels(kernel: Kernel) -> str:
    module, target = kernel.read_module(), kernel.compiled.metadata.target
    for line_number, op in enumerate(module.top.walk(), 1):
        op.location = f'"{_LABEL_FILE_NAME}":{line_number}:0'
    with mlir.write_temporary_ttgir(to_text(module)) as path:
        native = mlir.load_native_module(path, target)
    backend = _create_lowering_backend(target)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, backend.parse_options(kernel.options), kernel.compiled.src.language)
    with contextlib.suppress(_LoweringFinished):
        stages["llir"](native, kernel.options)  # Converts `native` to the LLVM dialect in place.
    return str(native)


def _get_lowered_text(kernel: Kernel) -> str:
    """Return the labeled kernel in the LLVM dialect, cached on disk under a key distinct from the kernel's."""
    entry = DiskCacheEntry("labeled.mlir", f"{_LABEL_FILE_NAME} {kernel.compiled.hash}")
    return entry.get_or_build(lambda: _lower_with_labels(kernel).encode()).decode()


def iter_lowered_instructions(kernel: Kernel) -> Iterator[tuple[int | None, str]]:
    """Yield the index in walk order of each instruction's op, or None if it has none, and the instruction's text."""
    text = _get_lowered_text(kernel)
    locations = Module(dict(_LOCATION_ALIAS.findall(text)), Op("builtin.module"))

    @functools.cache
    def get_op_index(location: str) -> int | None:
        frames = get_source_lines(locations, location)
        return next((frame.line - 1 for frame in frames if frame.file == _LABEL_FILE_NAME), None)

    for instruction, location in _INSTRUCTION_WITH_LOCATION.findall(text):
        yield get_op_index(location), instruction
