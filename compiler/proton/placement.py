"""Inserts automatic scopes into a kernel. A scope is delimited by two `MARKER` ops.

The IR is already pipelined, and a scope only reads a clock, so asynchronous ops stay asynchronous: the scope of a dot
measures its issue, and the scope of the following wait measures the remainder.
"""

import itertools

from tritonkit.compiler.analysis.memory_accesses import get_access
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Block, Module, Op
from tritonkit.compiler.ir.ops import Trait, WarpSpecializeOp, get_op_names
from tritonkit.compiler.ir.syntax import quote
from tritonkit.compiler.ir.types import Kind

MARKER = "proton.record"

_SCOPE_NAMES = {
    **dict.fromkeys(get_op_names(Trait.LOOP), "loop"),
    **dict.fromkeys(
        ["tt.dot", "tt.dot_scaled", "ttng.warp_group_dot", "ttng.tc_gen5_mma", "ttng.tc_gen5_mma_scaled"], "dot"
    ),
    **dict.fromkeys(["ttng.wait_barrier", "amdg.wait_barrier"], "mbarrier wait"),
    **dict.fromkeys(
        ["ttg.async_wait", "amdg.async_wait", "amdg.async_tdm_wait", "amdg.async_tdm_intrinsic_wait"], "copy wait"
    ),
    "ttng.async_tma_store_wait": "store wait",
    "ttng.warp_group_dot_wait": "dot wait",
    "ttg.warp_specialize": "partition 0",
}
_ARITHMETIC_PREFIXES = ("arith.", "math.", "tt.reduce", "tt.scan", "tt.extern_", "tt.precise_", "tt.elementwise_")
_MAX_RUNS = 4  # Between two timed ops. Each further scope would cost a clock reading in the loop.
_TIMEABLE_PARENT_TRAITS = (Trait.FUNCTION, Trait.IF, Trait.LOOP, Trait.WARP_SPECIALIZE, Trait.WORKER_PARTITIONS)


def _can_time(op: Op) -> bool:
    """Return False if `op` is in a region such as a combine function, which threads execute independently."""
    return all(outer.has_trait(*_TIMEABLE_PARENT_TRAITS) for outer in op.iter_ancestors() if outer.parent)


def insert_scope(name: str, first_op: Op, end_op: Op, location: str) -> None:
    """Insert a scope around the ops of one block from `first_op` up to, but excluding, `end_op`."""
    Builder(first_op).emit_op(MARKER, isStart="", name=quote(name)).location = location
    Builder(end_op).emit_op(MARKER, name=quote(name)).location = location


def _insert_prologue_and_epilogue(block: Block, kernel: Kernel, module: Module) -> None:
    loop_indices = [index for index, op in enumerate(block.ops) if op.has_trait(Trait.LOOP, Trait.WARP_SPECIALIZE)]
    if not loop_indices:
        return
    for name, ops in (("epilogue", block.ops[loop_indices[-1] + 1 :]), ("prologue", block.ops[: loop_indices[0] + 1])):
        if located_ops := [op for op in ops[:-1] if kernel.get_source_line(op, module)]:
            insert_scope(name, ops[0], ops[-1], located_ops[-1 if name == "epilogue" else 0].location)


def _classify_op(op: Op) -> str | None:
    """Return the name of the scope that `op` belongs in, or None if it may be in any, as address arithmetic may."""
    if any(map(get_access, op.walk())):
        return "memory" if not any(map(_is_arithmetic, op.walk())) else "mixed"
    return "compute" if any(map(_is_arithmetic, op.walk())) else None


def _is_arithmetic(op: Op) -> bool:
    is_float_tensor = any(v.type.kind is Kind.TENSOR and v.type.element.kind is Kind.FLOAT for v in op.results)
    return is_float_tensor and op.name != "arith.constant" and op.name.startswith(_ARITHMETIC_PREFIXES)


def _split_by_class(ops: list[Op]) -> list[tuple[str, Op, int]]:
    """Return the runs of `ops`, each as its scope name, its first op of that class, and the index at which it ends."""
    classified = [(name, index) for index, op in enumerate(ops) if (name := _classify_op(op))]
    groups = [(name, [index for _, index in group]) for name, group in itertools.groupby(classified, lambda c: c[0])]
    if not groups:
        return [("compute", op, len(ops)) for op in ops if any(v.type.kind is Kind.TENSOR for v in op.results)][:1]
    if len(groups) > _MAX_RUNS:
        return [("mixed", ops[classified[0][1]], len(ops))]
    ends = [*(indices[-1] + 1 for _, indices in groups[:-1]), len(ops)]
    return [(name, ops[indices[0]], end) for (name, indices), end in zip(groups, ends, strict=True)]


def _insert_loop_body_scopes(loop: Op, kernel: Kernel, module: Module) -> None:
    """Insert `memory` and `compute` scopes between the timed ops of `loop`. Most share those ops' clock readings."""
    ops = loop.get_body().ops[:]
    if not (timed_indices := [index for index, op in enumerate(ops) if op.name in _SCOPE_NAMES]):
        return
    for start, stop in zip([0, *(index + 1 for index in timed_indices)], [*timed_indices, len(ops) - 1], strict=True):
        first_op = ops[start]
        for name, named_op, end in _split_by_class(ops[start:stop]):
            if line := kernel.get_source_line(named_op, module):
                insert_scope(f"{name}@{line.line}", first_op, ops[start + end], named_op.location)
            first_op = ops[start + end]


def insert_automatic_scopes(kernel: Kernel, module: Module) -> None:
    timed_ops = [op for op in module.top.walk() if op.name in _SCOPE_NAMES and _can_time(op)]
    blocks = list(module.kernel.regions[0])
    for op in timed_ops:
        if op.has_trait(Trait.WARP_SPECIALIZE):
            blocks += [op.get_body(), *WarpSpecializeOp(op).worker_blocks]
    for block in blocks:
        _insert_prologue_and_epilogue(block, kernel, module)
    for op in timed_ops:
        if op.has_trait(Trait.FOR):
            _insert_loop_body_scopes(op, kernel, module)
    for op in timed_ops:
        assert op.parent
        line = kernel.get_source_line(op, module)
        name = (
            f"{_SCOPE_NAMES[op.name]}@{line.line}"
            if line and not op.has_trait(Trait.WARP_SPECIALIZE)
            else _SCOPE_NAMES[op.name]
        )
        if op.has_trait(Trait.LOOP):  # Nested loops can have the same source line.
            name += "'" * sum(
                outer.has_trait(Trait.LOOP) and kernel.get_source_line(outer, module) == line
                for outer in op.iter_ancestors()
            )
        insert_scope(name, op, op.parent.ops[op.parent.ops.index(op) + 1], op.location)
