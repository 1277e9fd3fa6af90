"""Resolves the branches on a block's rank in its cluster. All other control flow is the same in every block."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tritonkit.compiler.analysis.memory_accesses import get_access
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.executor.registry import get_implementation
from tritonkit.compiler.happens_before.vector_clock import PARTITIONS_PER_BLOCK
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.types import I1, Kind

_READ_RANK = re.compile(r"\s*mov\.[bsu]32\s+\$0,\s*%cluster_ctarank;\s*")
# These events cannot be moved out of a branch: they wait, or they stand for all blocks.
_COLLECTIVE_EVENTS = ("consan.wait", "consan.cluster_", "consan.publish", "consan.fork")
_SHARED_EVENTS = ("consan.allocate", "consan.index", "consan.view", "consan.has_index", "consan.response")


def _evaluate_in_blocks(value: Value, block_count: int) -> Any:
    """Return `value` in each block, or None unless it is a function of the rank and of constants only."""
    if not (op := value.producer) or value.type.kind is not Kind.INT:
        return None
    if _READ_RANK.fullmatch(op.get_string("asm_string")):
        return np.arange(block_count, dtype=np.int32)
    if not op.name.startswith("arith."):
        return None
    operands = []
    for operand in op.operands:
        operands.append(_evaluate_in_blocks(operand, block_count))
        if operands[-1] is None:
            return None
    return get_implementation(op).factory(op)(*operands)


def bind_block_rank(user: Op, values: Sequence[Value], rank: int) -> list[Value]:
    """Return `values` as the block `rank` computes them. The ops that depend on the rank are copied before `user`."""

    @functools.cache
    def bind_value(value: Value) -> Value:
        if not (op := value.producer) or op.regions or len(op.results) > 1 or get_access(op):
            return value
        if _READ_RANK.fullmatch(op.get_string("asm_string")):
            return Builder(user).constant(rank, value.type)
        if (
            value.type.element.kind not in (Kind.INT, Kind.POINTER)
            or (operands := list(map(bind_value, op.operands))) == op.operands
        ):
            return value
        copy = Builder(user).emit_value(op.name, operands, value.type)
        assert copy.producer
        copy.producer.properties = op.properties.copy()
        return copy

    return list(map(bind_value, values))


def reads_block_rank(module: Module) -> bool:
    return any(_READ_RANK.fullmatch(op.get_string("asm_string")) for op in module.top.walk())


def find_active_blocks(op: Op, block_count: int) -> list[int]:
    """Return the ranks of the blocks that the enclosing branches on the rank do not exclude from running `op`."""
    is_active = np.ones(block_count, bool)
    for inner, outer in itertools.pairwise([op, *op.iter_ancestors()]):
        if outer.has_trait(Trait.IF) and np.ndim(conditions := _evaluate_in_blocks(outer.operands[0], block_count)):
            is_active &= conditions == (inner.parent is outer.get_body())
    return np.flatnonzero(is_active).tolist()


def _disable_event(event: Op) -> None:
    assert event.parent
    if event.results:  # A load, whose result stays unknown.
        event.operands.append(Builder(event).constant(0, I1))
    else:
        event.parent.ops.remove(event)


def resolve_block_branches(module: Module, block_count: int) -> None:
    """Replace each `if` on the rank with the events of both branches, each in the blocks that take its branch."""
    branches = [
        op
        for op in (module.top.walk() if block_count > 1 else ())
        if op.has_trait(Trait.IF) and np.ndim(_evaluate_in_blocks(op.operands[0], block_count))
        if any(nested.name.startswith("consan.") for nested in op.walk())
    ]
    if not branches:
        return
    if any(op.results or any(nested.name.startswith(_COLLECTIVE_EVENTS) for nested in op.walk()) for op in branches):
        raise UnsupportedKernel("a branch on %cluster_ctarank has a result, or waits for a barrier")
    for event in [op for op in module.top.walk() if "partition" in op.properties and op.name not in _SHARED_EVENTS]:
        if event.get_integer("partition") // PARTITIONS_PER_BLOCK not in find_active_blocks(event, block_count):
            _disable_event(event)
    for op in branches:
        assert op.parent
        hoisted_ops = [inner for region in op.regions for block in region for inner in block.ops[:-1]]
        for hoisted in hoisted_ops:
            hoisted.parent = op.parent
        index = op.parent.ops.index(op)
        op.parent.ops[index : index + 1] = hoisted_ops
