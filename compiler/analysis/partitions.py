"""Determines which warp-specialized partition runs an op, and whether the op may run more than once."""

import itertools
from collections.abc import Iterator

from tritonkit.compiler.ir.nodes import Block, Module, Op
from tritonkit.compiler.ir.ops import Trait


def get_partitions(module: Module) -> Iterator[list[Block]]:
    """Yield the regions in which warps start: the kernel's body, then each worker partition."""
    yield module.kernel.regions[0]
    for op in module.top.walk():
        if op.has_trait(Trait.WORKER_PARTITIONS):
            yield from op.regions


def find_partition(op: Op, module: Module) -> Block | None:
    """Return the entry block of the partition that contains `op`, or None if `op` is in a called function."""
    for inner, outer in itertools.pairwise([op, *op.iter_ancestors()]):
        if outer is module.kernel:
            return outer.get_body()
        if outer.has_trait(Trait.WORKER_PARTITIONS):
            return next(region[0] for region in outer.regions if inner.parent in region)
    return None


def may_repeat(op: Op) -> bool:
    """Return whether one program may run `op` more than once, because it is in a loop or a called function."""
    return any(
        outer.has_trait(Trait.LOOP) or outer.get_string("sym_visibility") == "private" for outer in op.iter_ancestors()
    )
