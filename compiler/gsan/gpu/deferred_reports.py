"""Moves branches that only report past the loads and index arithmetic that follow them, and merges them into one.

ptxas schedules no instruction across a branch. Without the branches between them, loads are issued early and together.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection

from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Block, Module, Op
from tritonkit.compiler.ir.ops import Trait

_INTEGER_OPS = re.compile(r"arith\.(\w*[^f]i|constant|select)|tt\.(addptr|make_range|ptr_to_int|bitcast)")
_REPORTING_ASSEMBLY = re.compile(r"\{ // (snapshot|bounds|poison|branch):|ld\.param|mov\.")


def _has_no_effect(op: Op) -> bool:
    """Return whether `op` at most reports: it neither writes the kernel's memory, nor waits, nor traps."""
    if op.has_trait(Trait.IF):
        return all(_has_no_effect(inner) for region in op.regions for block in region for inner in block.ops[:-1])
    is_probe = _REPORTING_ASSEMBLY.match(op.get_string("asm_string"))
    return bool(is_probe or _INTEGER_OPS.fullmatch(op.name) or op.has_trait(Trait.SHAPE_ONLY))


def _is_load(op: Op) -> bool:
    return op.has_trait(Trait.LOAD, Trait.ASYNC_COPY, Trait.MEMDESC_VIEW) or op.name == "ttg.async_commit_group"


def _move_before(branches: list[Op], anchor: Op, block: Block) -> None:
    """Move `branches` of `block` before `anchor`, under one branch that tests all their conditions."""
    block.ops = [op for op in block.ops if op not in branches]
    if len(branches) > 1:
        builder = Builder(anchor)
        condition = functools.reduce(functools.partial(builder.arith, "ori"), (op.operands[0] for op in branches))
        block = builder.emit_if(condition).block
        anchor = block.ops[-1]
    for branch in branches:
        block.ops.insert(block.ops.index(anchor), branch)
        branch.parent = block


def defer_reports(module: Module, original_ops: Collection[Op]) -> None:
    """Move the inserted branches of `module` that only report, as far as no op with an effect lies between."""
    originals = set(original_ops)
    for block in [block for op in module.top.walk() if op in originals for region in op.regions for block in region]:
        pending: list[Op] = []
        for op in block.ops.copy():
            is_inserted_branch = op.has_trait(Trait.IF) and op not in originals
            if is_inserted_branch and not op.results and _has_no_effect(op):
                pending.append(op)
            elif pending and not (_is_load(op) or (_has_no_effect(op) and (is_inserted_branch or not op.regions))):
                _move_before(pending, op, block)
                pending = []
