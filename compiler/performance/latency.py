"""Finds the loads for which a program waits, and those that are prefetched."""

from collections.abc import Iterator
from typing import NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import AccessKind, get_access
from tritonkit.compiler.analysis.prefetches import find_prefetches
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.ir.nodes import Block, Op, Value
from tritonkit.compiler.ir.ops import OpView, SourceOp, Trait
from tritonkit.compiler.performance.instructions import InstructionMix

_find_prefetches = cache_per_kernel(find_prefetches)


class LoadLatency(NamedTuple):
    """The contribution of one execution of a load to the fields of `Counts` with the same names."""

    round_trips: float
    prefetch_trips: float
    is_prefetched: bool


def _is_in_loop(op: Op) -> bool:
    return any(outer.has_trait(Trait.LOOP) for outer in op.iter_ancestors())


def _get_prefetch_distance(flow: Flow, load: Op) -> int:
    """Return how many iterations ahead of its use `load` is issued, or 0 if its own iteration waits for it."""
    if not _is_in_loop(load):
        return 0
    if tiles := OpView(load).get_values("tile"):
        view = tiles[0].producer
        if view and view.name == "ttg.memdesc_index":
            return max(SourceOp(view).source.type.shape[0] - 1, 1)
        return int(not (view and view.has_trait(Trait.ALLOCATION)))
    users = flow.users.get(load.result, [])
    is_carried = all(user.name == "scf.yield" and next(user.iter_ancestors()).has_trait(Trait.LOOP) for user in users)
    return int(is_carried or load in _find_prefetches(flow.module))


def find_load_latencies(flow: Flow, block: Block, mixes: dict[Op, InstructionMix]) -> Iterator[tuple[Op, LoadLatency]]:
    """Yield the latency of each load, and of each atomic whose result is used, directly in `block`.

    Independent loads overlap, so only the first at each depth of the dependency graph has a round trip. No load moves
    above a store, a barrier or nested control flow.
    """
    depths: dict[Value, int] = {}  # The number of round trips after which a value is available.
    fence_depth, max_depth, has_prefetch = 0, 0, False
    for op in block.ops:
        access, depth = get_access(op), max((depths.get(operand, 0) for operand in op.operands), default=0)
        is_load = access is not None and access.kind is AccessKind.LOAD
        if is_load and (distance := _get_prefetch_distance(flow, op)):
            yield op, LoadLatency(0, (not has_prefetch) / distance, True)
            has_prefetch = True
        elif is_load or (access and op.results and op.result in flow.users and op.has_trait(Trait.ATOMIC)):
            depth = max(depth, fence_depth) + 1
            yield op, LoadLatency(depth > max_depth, 0, False)
            max_depth = max(max_depth, depth)
        elif op.name == "ttng.wait_barrier" or op.has_trait(Trait.LOOP):
            fence_depth = max_depth
        elif access or mixes[op].barriers:
            fence_depth = max(fence_depth, depth)
        depths |= dict.fromkeys(op.results, depth)
