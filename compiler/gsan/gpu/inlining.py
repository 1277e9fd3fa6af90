"""Makes Triton inline every function of an instrumented kernel, since only its own body can refer to its parameters."""

from collections.abc import Sequence

from tritonkit.compiler.compat.implicit_barriers import BarrierKind, find_implicit_barriers
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.compat.versions import get_barrier_op
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.ir.ops import Trait

_BUFFER_OPS = ("ttg.local_alloc", "ttg.local_load", "ttg.local_store", "ttg.async_copy_global_to_local")


def request_inlining(kernel: Kernel, module: Module, original_ops: Sequence[Op]) -> None:
    """Clear `noinline` in `module`, a copy of `kernel` whose ops were `original_ops` before it was instrumented.

    Triton orders a call conservatively against the caller's shared memory accesses, and drops those barriers once the
    call is inlined. The kernel's threads may rely on them, so they are made explicit.
    """
    for function in module.functions.values():
        function.attributes["noinline"] = "false"
    if not any(op.has_trait(Trait.CALL) for op in original_ops):
        return
    name, properties = get_barrier_op()
    for index, barriers in find_implicit_barriers(kernel).items():
        op = original_ops[index]
        if (BarrierKind.WARPS, False) in barriers and (op.name in _BUFFER_OPS or op.has_trait(Trait.CALL)):
            Builder(op).emit_op(name, **properties)
