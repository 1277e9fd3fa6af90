"""Barrier clocks: per-thread counters that tell whether a barrier separates two accesses of one program.

A clock advances by `BARRIER_INCREMENT` at each barrier, including those that Triton inserts while lowering, and by 1
before and after each release or acquire.
"""

from collections.abc import Sequence

from tritonkit.compiler.analysis.partitions import get_partitions, may_repeat
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.implicit_barriers import BarrierKind, find_implicit_barriers
from tritonkit.compiler.gsan.kernel_info import KernelInfo
from tritonkit.compiler.gsan.shadow.threads import ThreadRaceSite
from tritonkit.compiler.happens_before.release_acquire import BARRIER_INCREMENT, RecordKind
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import MemoryOp, Trait
from tritonkit.compiler.ir.portable import get_original_ops
from tritonkit.compiler.ir.types import I64
from tritonkit.compiler.transforms.state_threading import State, StateThreader

ADVANCE_CLOCK_OP = "gsan.advance_clock"


def needs_barrier_clocks(kernel_info: KernelInfo, sites_by_group: Sequence[Sequence[ThreadRaceSite]]) -> bool:
    """Return whether race detection needs clocks, given the thread-race sites of each alias group.

    A group's only site, if it executes once, can conflict only with itself, so barriers are irrelevant to it.
    """
    ops_by_group = [[kernel_info.sites[site.site_index].access.op for site in sites] for sites in sites_by_group]
    return bool(sites_by_group and kernel_info.sync_sites) or any(
        len(ops) > 1 or any(map(may_repeat, ops)) for ops in ops_by_group
    )


@cache_per_kernel
def count_distinguished_threads(kernel_info: KernelInfo) -> int:
    """Return how many threads the sync log must distinguish from the others. The module must be unmodified."""
    sync_ops = {kernel_info.sites[index].access.op: kinds for index, kinds in kernel_info.sync_sites.items()}
    if not sync_ops or any(MemoryOp(op).address.type.shape for op in sync_ops):
        return 1023 * bool(sync_ops)
    barriers, op_indices = (
        find_implicit_barriers(kernel_info.kernel),
        {op: op_index for op_index, op in enumerate(kernel_info.module.top.walk())},
    )
    is_fenced = all(
        (BarrierKind.WARPS, kind is RecordKind.ACQUIRE) in barriers.get(op_indices[op], ())
        for op in sync_ops
        for kind in sync_ops[op]
    )
    return 0 if is_fenced else 1  # Thread 0 executes a scalar atomic.


def get_initial_clock(partition: int) -> int:
    """Return the first clock of `partition`. Partitions start far apart, so their accesses are never compared."""
    return partition * 1_000_003 * BARRIER_INCREMENT


def insert_clock_markers(kernel_info: KernelInfo) -> list[Op]:
    """Insert an `ADVANCE_CLOCK_OP` wherever the clock advances, and return them. The module must be unmodified."""
    module, ops, increments = kernel_info.module, get_original_ops(kernel_info.module), {}
    for index, barriers in find_implicit_barriers(kernel_info.kernel).items():
        op = ops[index]
        is_container = op.has_trait(Trait.CONTAINER) and not op.has_trait(Trait.WARP_SPECIALIZE) and op.regions
        if not is_container and all(ancestor.has_trait(Trait.CONTAINER) for ancestor in op.iter_ancestors()):
            for kind, after in barriers:
                if kind in (BarrierKind.WARPS, BarrierKind.CLUSTER) or (
                    kind is BarrierKind.LANES and module.get_warp_count(op) == 1
                ):
                    increments[op, after and op is not op.parent.ops[-1]] = BARRIER_INCREMENT  # type: ignore[union-attr]
                    if op.has_trait(Trait.WARP_SPECIALIZE):
                        increments[op, False] = increments[op, True] = BARRIER_INCREMENT
    for index in kernel_info.sync_sites:
        for insertion_point in ((kernel_info.sites[index].access.op, after) for after in (False, True)):
            increments[insertion_point] = increments.get(insertion_point, 0) + 1
    return [
        Builder(op, after=after).emit_op(ADVANCE_CLOCK_OP, amount=str(amount))
        for (op, after), amount in increments.items()
    ]


def materialize_clocks(kernel_info: KernelInfo) -> dict[Op, Value]:
    """Thread the clock through the module as an SSA value, and return its value at each access and `while` loop."""
    module, markers, clocks = kernel_info.module, insert_clock_markers(kernel_info), {}
    loop_by_marker = {
        Builder(op).emit_op(ADVANCE_CLOCK_OP, amount="0"): op
        for op in list(module.top.walk())
        if op.has_trait(Trait.WHILE)
    }

    def update_clock(op: Op, state: State) -> State:
        clocks[loop_by_marker.get(op, op)] = state[0]
        if op.name != ADVANCE_CLOCK_OP:
            return state
        advanced = Builder(op).arith("addi", state[0], op.get_integer("amount"))
        op.parent.ops.remove(op)  # type: ignore[union-attr]
        return [advanced]

    threader = StateThreader(
        module, [*markers, *loop_by_marker, *(site.access.op for site in kernel_info.sites)], update_clock
    )
    for partition, region in enumerate(list(get_partitions(module))):
        threader.thread_region(region, [Builder(region[0].ops[0]).constant(get_initial_clock(partition), I64)])
    return clocks
