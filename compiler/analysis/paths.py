"""Control-flow reachability between two kinds of op."""

from collections.abc import Callable

from tritonkit.compiler.ir.nodes import Block, Module, Op
from tritonkit.compiler.ir.ops import Trait


def find_reachable_ops(module: Module, is_start: Callable[[Op], bool] | None, is_stop: Callable[[Op], bool]) -> set[Op]:
    """Return the ops on any path that begins after a start op and has not passed a stop op.

    Without `is_start`, paths begin at the kernel's entry. Every branch may be taken, and every loop may be skipped.
    """
    reached: set[Op] = set()

    def visit_region(blocks: list[Block], is_reachable: bool) -> bool:
        """Return whether a path can reach the region's exit. Triton's blocks branch only forward."""
        reachable_blocks, is_exit_reachable = set(blocks[:1] if is_reachable else ()), is_reachable and not blocks
        for block in blocks:
            is_reachable = block in reachable_blocks
            for op in block.ops:
                is_reachable = visit_op(op, is_reachable)
            reachable_blocks.update(block.ops[-1].successors if is_reachable else ())
            is_exit_reachable |= is_reachable and not block.ops[-1].successors
        return is_exit_reachable

    def visit_op(op: Op, is_reachable: bool) -> bool:
        if is_reachable:
            reached.add(op)
        if is_stop(op) or (is_start and is_start(op)):
            return not is_stop(op)
        if op.has_trait(Trait.CALL):
            return visit_region(module.get_callee(op).regions[0], is_reachable)
        exits = [visit_region(region, is_reachable) for region in op.regions]
        if op.has_trait(Trait.LOOP):
            if any(exits) and not is_reachable:  # The path continues in the next iteration.
                visit_op(op, True)
            return is_reachable or any(exits)
        return any(exits) if exits else is_reachable

    visit_region(module.kernel.regions[0], is_start is None)
    return reached
