"""Runs an access without its probes whenever one test of scalars shows that they would find nothing.

    if the whole tile is in bounds:
        the original access
    else:
        its probes, and the access with their mask

Probes need the address and the mask of all of a thread's vectors at once. Here they take no register on the usual path.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from tritonkit.compiler.gsan.gpu.probes.bounds import SUPPRESSED
from tritonkit.compiler.gsan.tile_ranges import TileRange
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Block, Op, Value
from tritonkit.compiler.ir.ops import MemoryOp, Trait
from tritonkit.compiler.ir.types import I32

_INDEX_OPS = re.compile(r"arith\.((add|sub|mul|and|x?or|cmp|trunc|ext[su])i)|tt\.(addptr|splat|broadcast|expand_dims)")
_MAX_COPIED_DEPTH = 12


class VersionedAccess(NamedTuple):
    op: Op
    original: Op  # A copy of `op` from before it was instrumented.
    is_safe: Value  # Its producer directly precedes the ops that were inserted for the probes.


def emit_containment_test(builder: Builder, addresses: TileRange, itemsize: int, start: Value, end: Value) -> Value:
    """Return whether all elements of `itemsize` bytes at `addresses` lie between `start` and `end`."""
    limit = builder.arith("subi", builder.arith("subi", end, start), itemsize - 1)
    limit = builder.arith("maxsi", builder.arith("subi", limit, addresses.span or 0), 0)
    is_inside = builder.compare("ult", builder.arith("subi", addresses.base, start), limit)
    return functools.reduce(builder.and_optional, dict.fromkeys(addresses.conditions), is_inside)


def iter_scalar_conjuncts(mask: Value) -> Iterator[Value]:
    """Yield the scalars that are true wherever `mask` is, such as the predicate of a pipelined iteration."""
    if not mask.type.shape:
        yield mask
    elif (op := mask.producer) and op.name in ("arith.andi", "tt.splat", "tt.broadcast"):
        for operand in op.operands:
            yield from iter_scalar_conjuncts(operand)


def _copy_index_arithmetic(branch: Block) -> None:
    """Compute in `branch` the offsets and masks that it uses, so that none is live before the branch."""
    users = [op for outer in branch.ops for op in outer.walk()]
    builder, results = Builder(branch.ops[0]), dict[Value, Value]()

    def copy_value(value: Value, depth: int = 0) -> Value:
        op = value.producer
        is_copied = op and op.parent is branch.parent.parent and value.type.shape and _INDEX_OPS.fullmatch(op.name)
        if op and is_copied and value not in results and depth < _MAX_COPIED_DEPTH:
            copy = builder.emit_op(op.name, [copy_value(each, depth + 1) for each in op.operands], **op.properties)
            copy.attributes, results[value] = op.attributes.copy(), copy.add_result(value.type)
        return results.get(value, value)

    for op in users:
        op.operands = list(map(copy_value, op.operands))


def _yield_mask(branch: Op, copy: MemoryOp, original_mask: Value | None) -> None:
    """Make `branch` yield the statuses from which the mask of `copy` is computed, if a bounds probe has replaced it.

    They stay integers, because a thread has too few predicate registers.
    """
    if (mask := copy.mask) and mask is not original_mask and (comparison := mask.producer):
        unchecked_yield, checked_yield = (region[0].ops[-1] for region in branch.regions)
        builder, statuses = Builder(unchecked_yield), comparison.operands[0]
        unchecked_yield.operands = [builder.cast("arith.extui", original_mask or builder.constant(1, mask.type), I32)]
        checked_yield.operands = [statuses]
        copy.mask = allowed = Builder(copy.op).compare("ne", branch.add_result(statuses.type), SUPPRESSED)
        assert allowed.producer
        allowed.producer.attributes = comparison.attributes.copy()


def insert_branch(access: VersionedAccess) -> None:
    """Move the probes of `access.op` into an `scf.if`, and also the op unless it is an asynchronous copy.

    With a copy in each branch, ptxas can serialize the `wgmma` instructions around it. So the branches yield its mask.
    """
    op, original, is_safe = access
    assert op.parent and is_safe.producer
    block, is_copy = op.parent, op.has_trait(Trait.ASYNC_COPY)
    builder = Builder(op, after=not is_copy)
    branch = builder.emit_op("scf.if", [is_safe])
    checked_range = slice(block.ops.index(is_safe.producer) + 1, block.ops.index(branch))
    checked_ops, block.ops[checked_range] = block.ops[checked_range], []
    unchecked, checked = (builder.add_region(branch).block for _ in range(2))
    for body, ops in ((unchecked, [] if is_copy else [original]), (checked, checked_ops)):
        body.ops[:0] = ops
        for each in ops:
            each.parent = body
    if is_copy:
        _yield_mask(branch, MemoryOp(op), MemoryOp(original).mask)
    else:
        branch.results, op.results = op.results, [Value(result.type, op) for result in op.results]
        unchecked.ops[-1].operands, checked.ops[-1].operands = original.results.copy(), op.results.copy()
        for result in branch.results:
            result.owner = branch
    for body in (unchecked, checked):
        _copy_index_arithmetic(body)
    # LLVM would move equal instructions at the start of the two branches back before them.
    Builder(checked.ops[0]).inline_asm("{ // branch: with probes\nmov.b32 $0, 0;\n}", "=r", [], I32)
