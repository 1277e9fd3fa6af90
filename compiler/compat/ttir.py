"""Access to a kernel's TTIR, in which tensors have no layouts yet, and to the compiler stage that assigns them."""

from collections.abc import Iterable
from typing import Any

from triton.compiler.compiler import make_backend

from tritonkit.compiler.compat import mlir
from tritonkit.compiler.compat.caching import DiskCacheEntry
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.parser import parse_module
from tritonkit.compiler.ir.printer import to_text

_ALL_ADDRESS_SPACES = "31 : i32"


def read_ttir(kernel: Kernel) -> Module:
    """Return a new copy of the TTIR of `kernel`. A Gluon kernel has none."""
    if "ttir" not in kernel.compiled.asm:
        raise UnsupportedKernel("it has no TTIR")
    return mlir.parse_ttgir(kernel.compiled.asm["ttir"], kernel.compiled.metadata.target)


def lower_ttir(kernel: Kernel, module: Module) -> Module:
    """Return the TTGIR of `module`, which is a modified copy of the TTIR of `kernel`. It is cached on disk."""
    text, target = to_text(module), kernel.compiled.metadata.target

    def run_stage() -> bytes:
        backend = make_backend(target)
        stages: dict[str, Any] = {}
        backend.add_stages(stages, backend.parse_options(kernel.options), kernel.compiled.src.language)
        with mlir.write_temporary_ttgir(text) as path:
            native = mlir.load_native_module(path, target)
        return to_text(mlir.from_native(stages["ttgir"](native, {}), path)).encode()

    entry = DiskCacheEntry("lowered.mlir", f"{kernel.compiled.hash} {text}")
    return parse_module(entry.get_or_build(run_stage).decode())


def disable_pipelining(ops: Iterable[Op]) -> None:
    """Prevent software pipelining of the loops among `ops`."""
    for loop in (op for op in ops if op.has_trait(Trait.FOR)):
        loop.attributes["tt.num_stages"] = "1 : i32"


def emit_debug_barrier(builder: Builder) -> None:
    """Insert the op of `tl.debug_barrier`, which also orders accesses to global memory."""
    if require_supported_version() < (3, 7):
        builder.emit_op("gpu.barrier")
    else:
        builder.emit_op("ttg.barrier", addrSpace=_ALL_ADDRESS_SPACES)
