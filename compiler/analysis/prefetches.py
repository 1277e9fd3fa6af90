"""Finds the loads that the software pipeliner has moved to an earlier iteration, with their results kept in registers.

The pipeliner peels the loads of the first iterations off the loop, so a prefetched load has copies just before its loop
with the same source location. A prefetch written in the kernel's source has a different location.
"""

from typing import NamedTuple

from tritonkit.compiler.ir.locations import get_source_lines
from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.ir.ops import Trait


class Prefetch(NamedTuple):
    id: int
    loop: Op


def find_prefetches(module: Module) -> dict[Op, Prefetch]:
    """Map each prefetched load and all of its peeled copies to one `Prefetch`."""
    prefetches: dict[Op, Prefetch] = {}
    for loop in (op for op in module.top.walk() if op.has_trait(Trait.FOR)):
        siblings = loop.parent.ops if loop.parent else []
        preceding_loads = [
            op for op in siblings[: siblings.index(loop)] if op.has_trait(Trait.LOAD) and op not in prefetches
        ]
        loads = [op for op in loop.get_body().ops if op.has_trait(Trait.LOAD)]
        for load in loads:
            copies = [op for op in preceding_loads if op.location == load.location]
            is_unrolled = sum(op.location == load.location for op in loads) > 1
            if copies and not is_unrolled and get_source_lines(module, load.location):
                prefetches |= dict.fromkeys([*copies, load], Prefetch(len(prefetches), loop))
    return prefetches
