"""Reduces a kernel to the ops that compute its control flow and addresses, and inserts the ops that record those.

A slice has no store, and normally no dot, barrier or floating-point arithmetic. It is run on the executor only.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import AccessKind, PointerAccess, get_access
from tritonkit.compiler.analysis.synchronization import is_polling_op
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Block, Module, Op, Value
from tritonkit.compiler.ir.ops import ConditionalOp, ForOp, OpView, Trait, WhileOp
from tritonkit.compiler.ir.printer import clone_module
from tritonkit.compiler.ir.types import I1, Kind

REMOVED_OP = "performance.removed"
COUNT_BLOCK_OP = "performance.count_block"
RECORD_ACCESS_OP = "performance.record_access"
LIMIT_FOR_OP = "performance.limit_for"
LIMIT_WHILE_OP = "performance.limit_while"
_CONTROL_TRAITS = (Trait.CONTAINER, Trait.CALL)


def list_blocks(module: Module) -> list[Block]:
    """Return the blocks that whole warps execute, which excludes combine functions."""
    return [
        block
        for op in module.top.walk()
        if op.parent and all(outer.has_trait(Trait.CONTAINER) for outer in (op, *op.iter_ancestors()))
        for region in op.regions
        for block in region
        if not block.ops[0].has_trait(Trait.WORKER_PARTITIONS)
    ]


def find_enclosing_block(op: Op) -> Block | None:
    """Return the innermost block of `list_blocks` that contains `op`."""
    return next((inner.parent for inner in (op, *op.iter_ancestors()) if _is_in_container(inner)), None)


def _is_in_container(op: Op) -> bool:
    return all(outer.has_trait(Trait.CONTAINER) for outer in op.iter_ancestors())


def is_polling_loop(flow: Flow, op: Op) -> bool:
    """Return whether `op` is a `while` loop whose condition depends on what other programs write."""
    return op.has_trait(Trait.WHILE) and any(
        value.producer and is_polling_op(value.producer)
        for value in flow.find_data_dependencies([WhileOp(op).condition])
    )


def _find_live_ops(flow: Flow, ops: Sequence[Op], roots: Iterable[Value]) -> tuple[set[Op], set[Value]]:
    """Return the ops and the values that `roots` depend on, including through shared memory and tensor maps."""

    def get_buffer_sources(op: Op) -> set[Value]:
        buffers = [operand for operand in op.operands if operand.type.kind is Kind.MEMDESC]
        return {value for value in flow.find_data_dependencies(buffers) if value.type.kind is Kind.MEMDESC}

    buffer_sources = {op: get_buffer_sources(op) for op in ops if not op.has_trait(Trait.NO_BUFFER_ACCESS)}
    roots, live_ops = list(roots), set[Op]()
    while True:
        values = flow.find_data_dependencies(
            [*roots, *(operand for op in live_ops for inner in op.walk() for operand in inner.operands)]
        )
        has_descriptor = any(value.type.kind is Kind.DESCRIPTOR for value in values)
        found = {
            op
            for op in ops
            if not values.isdisjoint([*op.results, *buffer_sources.get(op, ())])
            or (has_descriptor and op.name == "ttng.tensormap_create")
        }
        if found == live_ops:
            return live_ops, values
        live_ops = found


def _get_recorded_operands(op: Op) -> list[Value] | None:
    """Return the pointer and the mask of a global access, as far as it has them, or None for any other op."""
    if not (access := get_access(op)):
        return None
    return [*OpView(op).get_values("pointer"), *filter(None, [access.mask])]


@dataclass(frozen=True, eq=False)
class Slice:
    module: Module
    reads_memory: bool
    depends_on_program: bool


def build_slice(original: Module, *, records_accesses: bool) -> Slice:
    """Return the slice of `original` that counts its blocks and, with `records_accesses`, records its accesses.

    The inserted ops refer to a block by its index in `list_blocks`, and to an op by its index in walk order.
    """
    module = clone_module(original)
    flow, blocks = Flow(module), list_blocks(module)
    op_indices = {op: index for index, op in enumerate(module.top.walk())}
    ops = [op for block in blocks for op in block.ops[:-1] if not op.has_trait(*_CONTROL_TRAITS)]
    recorded = {op: values for op in ops if records_accesses and (values := _get_recorded_operands(op)) is not None}
    roots = [value for block in blocks for op in block.ops for value in op.control_operands]
    live_ops, live_values = _find_live_ops(flow, ops, [*roots, *(v for values in recorded.values() for v in values)])
    polling_loops = {block.parent for block in blocks if is_polling_loop(flow, block.parent)}
    loaded = [access for op in live_ops if (access := get_access(op)) and access.kind is not AccessKind.STORE]

    for op, operands in recorded.items():
        has_pointer = isinstance(get_access(op), PointerAccess)
        Builder(op).emit_op(RECORD_ACCESS_OP, operands, op=str(op_indices[op]), has_pointer=str(has_pointer).lower())
    for op in (op for op in ops if op not in live_ops):
        op.name, op.operands, op.regions = REMOVED_OP, [], []
    for index, block in enumerate(blocks):
        loop = block.parent
        Builder(block.ops[0]).emit_op(COUNT_BLOCK_OP, block=str(index))
        if loop.has_trait(Trait.FOR):
            is_invariant = live_values.isdisjoint(block.args) and not any(
                op.has_trait(Trait.CALL) or (op in live_ops and not op.results) for op in loop.walk()
            )
            view = ForOp(loop)
            view.stop = Builder(loop).emit_value(
                LIMIT_FOR_OP, loop.control_operands, view.stop.type, is_invariant=str(is_invariant).lower()
            )
        elif loop.has_trait(Trait.WHILE) and block is loop.get_body():
            branch = ConditionalOp(block.ops[-1])
            branch.condition = Builder(branch.op).emit_value(
                LIMIT_WHILE_OP, [branch.condition], I1, is_polling=str(loop in polling_loops).lower()
            )
    return Slice(module, bool(loaded), any(op.name == "tt.get_program_id" for op in live_ops))
