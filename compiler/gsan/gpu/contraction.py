"""Keeps probes from changing which products are contracted into FMA instructions, and so from changing results.

A division is lowered to a product, which ptxas contracts with an addition only in the same basic block. Every probe
ends a basic block, so a division that a probe separates from its additions is moved down to them. LLVM contracts
multiplications itself, across probes but not across an inserted `scf.if`.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from tritonkit.compiler.analysis.dataflow import Flow, find_reachable
from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.ir.ops import Trait

_ADDITIONS = ("arith.addf", "arith.subf", "tt.reduce", "tt.scan")
_POSSIBLE_ADDITIONS = (*_ADDITIONS, "tt.extern_elementwise")
_PRODUCTS = re.compile(r"arith\.(mul|div)f|math\.\w+|tt\.extern_elementwise")  # A function may end in a product.


def _is_forwarding(op: Op) -> bool:
    return op.has_trait(Trait.SHAPE_ONLY) or op.name == "arith.negf"


def find_ops_inside_contractions(flow: Flow) -> set[Op]:
    """Return the ops that lie between a product and a possible addition of it. A branch there would change rounding."""

    def get_forwarded_users(op: Op) -> list[Op]:
        is_forwarding = _is_forwarding(op) or op.has_trait(Trait.SELECT, Trait.LAYOUT_ONLY)
        return flow.users[op.result] if is_forwarding else []

    ops: set[Op] = set()
    for product in (op for op in flow.module.top.walk() if _PRODUCTS.fullmatch(op.name) and op.results):
        users = find_reachable(flow.users[product.result], get_forwarded_users)
        block = product.parent
        if block and (additions := [op for op in users if op.name in _POSSIBLE_ADDITIONS and op.parent is block]):
            ops.update(block.ops[block.ops.index(product) : max(map(block.ops.index, additions))])
    return ops


def sink_products(module: Module, original_ops: Collection[Op], masked_ops: Collection[Op]) -> None:
    """Move each product that only additions use past the inserted ops that would prevent its contraction.

    `masked_ops` are the accesses that had a mask in the original kernel. For ptxas, each ends a basic block there too.
    """
    users, originals = Flow(module).users, set(original_ops)
    for product in (op for op in original_ops if op.name in ("arith.divf", "arith.mulf")):
        dependents = [
            product,
            *find_reachable(users[product.result], lambda op: users[op.result] if _is_forwarding(op) else []),
        ]
        additions = [op for op in dependents[1:] if not _is_forwarding(op)]
        block = product.parent
        if not (block and additions) or any(op.name not in _ADDITIONS for op in additions):
            continue
        if any(op.parent is not block for op in dependents):
            continue
        start, end = block.ops.index(product), min(map(block.ops.index, additions))
        between = block.ops[start:end]
        if any(op.has_trait(Trait.LOOP, Trait.IF) for op in between if op in originals):
            continue
        if product.name == "arith.divf" and any(op in masked_ops for op in between):
            continue
        inserted = (op for op in between if op not in originals)
        if any(op.regions or (product.name == "arith.divf" and "asm_string" in op.properties) for op in inserted):
            block.ops[start:end] = sorted(between, key=dependents.__contains__)
