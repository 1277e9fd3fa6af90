"""Conversion of TTGIR between generic and custom form, and layout evaluation, through Triton's MLIR bindings.

A native module is the bindings' module object, as opposed to tritonkit's `Module`.
"""

import atexit
import contextlib
import functools
import pickle
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from triton._C.libtriton import gluon_ir, ir, proton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend
from triton.runtime.cache import triton_key

from tritonkit.compiler.compat.caching import load_or_compute, load_or_compute_bytes
from tritonkit.compiler.ir.layout import Layout
from tritonkit.compiler.ir.nodes import Module
from tritonkit.compiler.ir.parser import parse_module
from tritonkit.compiler.ir.syntax import format_dictionary, quote
from tritonkit.compiler.ir.types import Type

_INVALID_FUNCTION = "tritonkit.invalid"
_RANKLESS_ENCODING = re.compile(r"(#ttg\.nvmma_shared<\{(?![^}]*rank)[^}]*CGALayout = \[\[([^\]]*)\][^}]*)")


def _add_rank(encoding: re.Match[str]) -> str:
    """Return `encoding` with an explicit rank, unless the rank is 2.

    Triton 3.6 omits the rank when it prints a cluster layout, but its parser defaults to rank 2.
    """
    rank = encoding[2].count(",") + 1
    return encoding[1] + f", rank = {rank}" * (rank != 2)


@contextlib.contextmanager
def write_temporary_ttgir(text: str) -> Iterator[str]:
    """Yield the path of a temporary file that contains `text`. Triton parses IR from files only."""
    with tempfile.TemporaryDirectory(prefix="tritonkit") as directory:
        path = Path(directory, "kernel.ttgir")
        path.write_text(_RANKLESS_ENCODING.sub(_add_rank, text), encoding="utf-8")
        yield str(path)


def create_context(target: GPUTarget) -> Any:
    context = ir.context()
    ir.load_dialects(context)
    make_backend(target).load_dialects(context)
    proton.load_dialects(context)
    return context


def load_native_module(path: str, target: GPUTarget) -> Any:
    context = create_context(target)
    native = ir.parse_mlir_module(path, context)
    native.context = context
    return native


def _print_native_module(native: Any, path: str) -> str:
    """Return the text of `native` with `path` replaced by a constant.

    The parser gives an argument without a location that of the file, whose random name must not reach a cache key.
    """
    return str(native).replace(quote(path), '"ttgir"') if path else str(native)


def parse_ttgir(ttgir: str, target: GPUTarget) -> Module:
    """Parse TTGIR in generic or custom form."""
    module = pickle.loads(_load_pickled_module(ttgir, target))
    return _parse_generic_form(module) if isinstance(module, str) else module


@functools.lru_cache(maxsize=2)  # A kernel's first launch may read its module several times.
def _load_pickled_module(ttgir: str, target: GPUTarget) -> bytes:
    """Return the pickled module, which loads three times as fast as it parses, or else its pickled generic form."""

    def pickle_module() -> bytes:
        with write_temporary_ttgir(ttgir) as path:
            generic_form = _print_generic_form(load_native_module(path, target), path)
        try:
            return pickle.dumps(_parse_generic_form(generic_form))
        except RecursionError:  # The pickler follows each branch to a later block.
            return pickle.dumps(generic_form)

    return load_or_compute_bytes("module.pickle", f"{triton_key()} {target} {ttgir}", pickle_module)


def _print_generic_form(native: Any, path: str) -> str:
    # The bindings print generic form only for a module that fails verification, as one with an empty block does.
    builder = ir.builder(native.context)
    invalid_function = builder.get_or_insert_function(
        native, _INVALID_FUNCTION, builder.get_function_ty([], []), "private", False
    )
    native.push_back(invalid_function)
    invalid_function.add_entry_block()
    return _print_native_module(native, path)


def _parse_generic_form(text: str) -> Module:
    module = parse_module(text)
    module.top.get_body().ops.remove(module.functions[_INVALID_FUNCTION])
    return module


def from_native(native: Any, path: str = "") -> Module:
    """Convert `native`, which was parsed from the file `path`, to a `Module`. This invalidates `native`."""
    return _parse_generic_form(_print_generic_form(native, path))


def to_custom_form(ttgir: str, target: GPUTarget, *, locations: bool = True) -> str:
    """Verify `ttgir` and return it in Triton's custom form."""
    with write_temporary_ttgir(ttgir) as path:
        native = load_native_module(path, target)
    return _print_native_module(native, path) if locations else native.str_nodebug()


@atexit.register
def _suppress_leak_report() -> None:
    """Prevent the leak report that Triton 3.9 prints at exit, because the bindings never release Gluon's layouts.

    At shutdown Python clears the modules that are still referenced, so referencing Triton's modules from a leaked class
    prevents the report.
    """
    if layouts_module := sys.modules.get("triton.experimental.gluon.language._layouts"):
        layouts_module.BlockedLayout._modules = [
            module for name, module in list(sys.modules.items()) if name.startswith("triton")
        ]


def compute_layouts(module: Module, types: Iterable[Type], target: GPUTarget) -> dict[Type, Layout]:
    """Return the layout of each tensor type in `types`, as the installed Triton defines it."""
    unique_types = list(dict.fromkeys(types))
    aliases = "\n".join(f"{name} = {value}" for name, value in module.aliases.items() if not value.startswith("loc("))
    args = ", ".join(f"%{index}: {type}" for index, type in enumerate(unique_types))
    attributes = format_dictionary(module.top.attributes)
    text = f"{aliases}\nmodule attributes {{{attributes}}} {{ tt.func @f({args}) {{ tt.return }} }}"
    key = f"{triton_key()} {target} {text}"  # Creating the bindings' context alone takes milliseconds.
    bases = load_or_compute("layouts.json", key, lambda: list(_iter_layout_bases(text, unique_types, target)))
    return {
        type: Layout(*(tuple(map(tuple, part)) for part in parts))
        for type, parts in zip(unique_types, bases, strict=True)
    }


def _iter_layout_bases(text: str, types: Iterable[Type], target: GPUTarget) -> Iterator[tuple[Any, ...]]:
    """Yield the fields of a `Layout` for each argument of the function in `text`."""
    with write_temporary_ttgir(text) as path:
        native = load_native_module(path, target)
    builder = gluon_ir.GluonOpBuilder(native.context)
    for index, type in enumerate(types):
        encoding = builder.get_gluon_layout_from_tensor(native.get_function("f").args(index))
        linear = builder.to_linear_layout(encoding._to_ir(builder), list(type.shape))
        yield linear.reg_bases, linear.lane_bases, linear.warp_bases, linear.block_bases
