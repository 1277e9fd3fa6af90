"""Moves the probes that write the sync log out of critical sections.

Inserting a record waits for memory about four times, and every program that waits for a lock would wait as well. So
only the atomics that establish an order stay in place. Their results reach the logging probes as SSA values.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from tritonkit.compiler.analysis.memory_accesses import get_access
from tritonkit.compiler.analysis.partitions import may_repeat
from tritonkit.compiler.analysis.spin_loops import PollKind
from tritonkit.compiler.analysis.synchronization import find_enclosing_spin_loop
from tritonkit.compiler.gsan.kernel_info import KernelInfo, Site
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Block, Op, Value
from tritonkit.compiler.ir.ops import Trait

_FIXED_ADDRESS_POLLS = PollKind.FLAG_READ, PollKind.RETRIED_UPDATE


def find_simple_spin_loop(site: Site) -> Op | None:
    """Return the spin loop of `site`, if its only access is `site`, unmasked and to a fixed address in each attempt."""
    op, loop = site.access.op, find_enclosing_spin_loop(site.access.op)
    if not loop or op.parent is not loop.get_body() or site.poll_kind not in _FIXED_ADDRESS_POLLS:
        return None
    is_only_access = all(other is op or not (get_access(other) or other.has_trait(Trait.CALL)) for other in loop.walk())
    return loop if is_only_access and not site.access.mask and op.name != "tt.atomic_poll" else None


def has_nothing_to_release(kernel_info: KernelInfo, site: Site, shadowed_sites: Container[int]) -> bool:
    """Return whether no shadowed access and no acquire of another site can precede the lock attempts of `site`."""
    if not (loop := find_simple_spin_loop(site)) or may_repeat(loop) or site.index in shadowed_sites:
        return False
    if len(kernel_info.module.functions) > 1 or any(op.successors for op in kernel_info.module.top.walk()):
        return False  # Site indices are not in the order of execution.
    return not any(index in shadowed_sites or index in kernel_info.sync_sites for index in range(site.index))


def export_values(block: Block, values: Sequence[Value]) -> list[Value]:
    """Return `values` as results of the op that contains `block`.

    For the condition block of an `scf.while` they are those of the last iteration. For a branch of an `scf.if` they are
    0 if the other branch ran.
    """
    parent = block.parent
    block.ops[-1].operands += values
    if parent.has_trait(Trait.WHILE):
        for value in values:
            parent.get_body(1).add_arg(value.type)
    else:
        if not parent.regions[1]:
            parent.regions.pop()
            Builder(parent).add_region(parent)
        terminator = next(region[0] for region in parent.regions if region[0] is not block).ops[-1]
        terminator.operands += [Builder(terminator).constant(0, value.type) for value in values]
    return [parent.add_result(value.type) for value in values]


def defer_past_release(probe: Op, release_ops: Container[Op]) -> None:
    """Move `probe` after the next of `release_ops`, unless a loop lies between. Zero operands must disable `probe`."""
    anchor, exited_blocks = probe, list[Block]()
    while block := anchor.parent:
        for op in block.ops[block.ops.index(anchor) + 1 :]:
            if any(inner.has_trait(Trait.LOOP) for inner in op.walk()):
                return
            if op in release_ops:
                for exited_block in exited_blocks:
                    probe.operands = export_values(exited_block, probe.operands)
                (exited_blocks or [block])[0].ops.remove(probe)
                block.ops.insert(block.ops.index(op) + 1, probe)
                probe.parent = block
                return
        if not (anchor := block.parent).has_trait(Trait.IF):
            return
        exited_blocks.append(block)
