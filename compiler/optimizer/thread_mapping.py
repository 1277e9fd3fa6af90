"""Makes a kernel's results independent of which thread accesses which element, which new layouts change.

A store and a reload of one element are ordered without a barrier only while both are in the same thread. So a barrier
is inserted between any two accesses that may conflict.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import AccessKind, find_accesses, find_opaque_ops
from tritonkit.compiler.analysis.pointer_provenance import UNKNOWN_ORIGIN, Origins, compute_pointer_origins
from tritonkit.compiler.compat.codegen import compile_function
from tritonkit.compiler.compat.ttir import disable_pipelining, emit_debug_barrier
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.ir.ops import MemoryOp, Trait
from tritonkit.compiler.ir.types import Kind

# PTX special registers and warp-level instructions, and their counterparts in AMDGCN and in the device libraries.
_THREAD_DEPENDENT_CODE = re.compile(
    r"%(\w*tid|lane|warp|sm|clock)|shfl|vote|match|redux|activemask|elect|mma|movmatrix"
    r"|lane|dpp|row_|quad_perm|permute|swizzle|mbcnt|mfma|ballot|exec|workitem|ockl|sreg"
)


def _describe_thread_dependence(op: Op) -> str | None:
    if op.has_trait(Trait.ATOMIC) or op.get_flag("isVolatile"):
        return "an atomic or volatile access"
    if (code := op.get_attribute("asm_string") or op.get_attribute("symbol")) and (
        not op.get_flag("pure") or op.get_integer("packed_element") > 1 or _THREAD_DEPENDENT_CODE.search(code)
    ):
        return "assembly or an external function that may depend on the thread"
    if op.name == "tt.cat":
        return "an op that may reorder elements"
    if op.name == "tt.print" or op.has_trait(Trait.CALL) or op.get_flag("tt.warp_specialize"):
        return "a print, a call or warp specialization"
    if any(value.type.kind is Kind.DESCRIPTOR for value in op.operands):
        return "a tensor descriptor"
    return None


def require_thread_independence(module: Module) -> None:
    """Raise `UnsupportedKernel` if an op of the TTIR `module` may behave differently under other layouts."""
    if reason := next(filter(None, map(_describe_thread_dependence, module.top.walk())), None):
        raise UnsupportedKernel(f"it has {reason}")
    if find_opaque_ops(module):
        raise UnsupportedKernel("it has a memory access of an unknown kind")


def _find_origins(module: Module) -> tuple[dict[Op, Origins], set[Op]]:
    """Return the origins of each access in walk order, and the set of stores."""
    origins, accesses = compute_pointer_origins(Flow(module)), find_accesses(module)
    stores = {access.op for access in accesses if access.kind is not AccessKind.LOAD}
    return {access.op: origins[MemoryOp(access.op).address] for access in accesses}, stores


def compile_alias_guard(module: Module, argument_indices: Sequence[int]) -> Callable[[Sequence[Any]], bool]:
    """Return a function that tests whether an argument that the TTIR `module` writes may overlap another.

    It compares storages, so a pointer without one may overlap anything. `argument_indices` maps each parameter to
    its index in the function's arguments.
    """
    origins, stores = _find_origins(module)
    written = {origin for store in stores for origin in origins[store]}
    accessed = sorted(frozenset().union(*origins.values()) - {UNKNOWN_ORIGIN})
    lines = ["try:", " pass"]
    for index in accessed:
        lines.append(f" storage = arguments[{argument_indices[index]}].untyped_storage()")
        lines.append(f" start{index} = storage.data_ptr(); end{index} = start{index} + storage.nbytes()")
    overlaps = [
        f"start{first} < end{second} and start{second} < end{first}"
        for first, second in itertools.combinations(accessed, 2)
        if first in written or second in written
    ]
    lines += ["except (AttributeError, RuntimeError): return True", f"return {' or '.join(overlaps) or False}"]
    return compile_function("arguments", lines, {})


def _get_loops(op: Op) -> set[Op]:
    return {outer for outer in op.iter_ancestors() if outer.has_trait(Trait.LOOP)}


def insert_barriers(module: Module, *, may_alias: bool) -> None:
    """Order each pair of different ops in the TTIR `module` that may access one address, if either is a store.

    Without `may_alias`, different pointer arguments refer to different memory.
    """
    origins, stores = _find_origins(module)
    indices = {op: index for index, op in enumerate(origins)}

    def may_conflict(first: Op, second: Op) -> bool:
        if first is second or not (first in stores or second in stores):
            return False
        is_unknown = may_alias or UNKNOWN_ORIGIN in origins[first] | origins[second]
        return is_unknown or not origins[first].isdisjoint(origins[second])

    for op in origins:
        assert op.parent is not None
        conflicts = {
            other
            for other in origins
            if may_conflict(other, op) and (indices[other] < indices[op] or _get_loops(other) & _get_loops(op))
        }
        preceding_ops = op.parent.ops[: op.parent.ops.index(op)][::-1]
        unordered_ops = list(itertools.takewhile(lambda other: not other.has_trait(Trait.BARRIER), preceding_ops))
        if len(unordered_ops) < len(preceding_ops):
            conflicts &= {inner for outer in unordered_ops for inner in outer.walk()}
        if conflicts:
            emit_debug_barrier(Builder(op))
    # Pipelining would move a load across a barrier.
    disable_pipelining(loop for op in module.top.walk() if op.has_trait(Trait.BARRIER) for loop in _get_loops(op))
