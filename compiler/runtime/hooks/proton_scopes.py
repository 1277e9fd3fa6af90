"""Recovery of a kernel's Proton scopes, which Triton omits unless its own profiler is running."""

import sys
import threading
from typing import Any, NamedTuple

from triton._C.libtriton import proton
from triton.compiler.compiler import ASTSource, make_backend
from triton.language.core import _unwrap_if_constexpr

from tritonkit.compiler.compat import mlir
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.ir.nodes import Module
from tritonkit.compiler.runtime.patching import replace_attribute


class ScopedModules(NamedTuple):
    """A kernel's IR with its `proton.record` ops, before Triton's passes and after them."""

    frontend_ir: Module
    ttgir: Module | None  # None if one of Triton's passes fails on the scopes.


def read_with_scopes(kernel: Kernel) -> ScopedModules | None:
    """Return the IR of `kernel` with its `proton.record` ops, or None if it has none. No cache is read or written."""
    language: Any = sys.modules.get("triton.profiler.language")
    source, target = kernel.compiled.src, kernel.compiled.metadata.target
    if not language or not isinstance(source, ASTSource):
        return None
    thread_id, record_ops = threading.get_ident(), []

    def emit_record(is_start: bool, scope_name: Any, semantic: Any) -> None:
        if threading.get_ident() == thread_id:  # Another thread may be compiling an uninstrumented kernel.
            record_ops.append(proton.create_proton_record(semantic.builder, is_start, _unwrap_if_constexpr(scope_name)))

    backend = make_backend(target)
    options = backend.parse_options(kernel.options)
    context = mlir.create_context(target)
    with replace_attribute(language, "record", emit_record):
        native = source.make_ir(
            target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
    if not record_ops:
        return None
    frontend_ir = mlir.parse_ttgir(str(native), target)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    try:
        for name in list(stages)[: list(stages).index("ttgir") + 1]:
            native = stages[name](native, {})
    except RuntimeError:
        return ScopedModules(frontend_ir, None)
    return ScopedModules(frontend_ir, mlir.parse_ttgir(str(native), target))
