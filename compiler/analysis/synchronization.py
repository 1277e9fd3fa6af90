"""Identifies the ops through which one program of a kernel can order its accesses after those of another."""

import re
from collections.abc import Sequence

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import (
    STORE_WAIT,
    AccessKind,
    TileAccess,
    find_accesses,
    find_opaque_ops,
    get_access,
)
from tritonkit.compiler.analysis.partitions import may_repeat
from tritonkit.compiler.analysis.paths import find_reachable_ops
from tritonkit.compiler.compat.versions import has_full_store_waits
from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.ir.ops import MemoryOp, Trait, WhileOp

FULL_WAIT_REMEDY = (
    "call store_wait(0, read_only=False), or before Triton 3.8 run cp.async.bulk.wait_group 0 as assembly"
)
GLOBAL_PROXY_FENCE_REMEDY = "run fence.proxy.async.global as assembly"

_ACQUIRE, _RELEASE, _ACQUIRE_RELEASE = 2, 3, 4  # Values of the `sem` attribute.
_BLOCK_SCOPE, _SYSTEM_SCOPE = 2, 3  # Values of the `scope` attribute.
_ORDERING_INSTRUCTION = re.compile(r"\.(acquire|acq_rel|volatile)\b|\bmembar\b|\bfence\.(sc|gpu|sys)\b")
_GLOBAL_PROXY_FENCE = re.compile(r"\bfence\.proxy\.async(\.global)?\s*;")


def is_polling_op(op: Op) -> bool:
    """Return whether repeating `op` can observe a concurrent write by another program."""
    return op.has_trait(Trait.ATOMIC) or op.get_flag("isVolatile")


def is_system_scoped(op: Op) -> bool:
    return op.get_integer("scope") == _SYSTEM_SCOPE


def is_block_scoped(op: Op) -> bool:
    """Return whether `op` is an atomic with `scope="cta"`, which is non-atomic with respect to other blocks."""
    return op.has_trait(Trait.ATOMIC) and op.get_integer("scope") == _BLOCK_SCOPE


def _can_order_programs(op: Op) -> bool:
    return op.has_trait(Trait.ATOMIC) and not is_block_scoped(op)


def is_release_op(op: Op) -> bool:
    return _can_order_programs(op) and op.get_integer("sem") in (_RELEASE, _ACQUIRE_RELEASE)


def find_acquire_ops(module: Module) -> list[Op]:
    """Return the atomics that acquire. `acq_rel` is Triton's default, so it counts only if the result is used."""
    used_values = {operand for op in module.top.walk() for operand in op.operands}
    return [
        op
        for op in filter(_can_order_programs, module.top.walk())
        if op.get_integer("sem") == _ACQUIRE
        or (op.get_integer("sem") == _ACQUIRE_RELEASE and not used_values.isdisjoint(op.results))
    ]


def find_ordering_assembly(module: Module) -> Op | None:
    """Return the first inline assembly op that contains an acquire, a volatile access or a memory fence."""
    return next((op for op in module.top.walk() if _ORDERING_INSTRUCTION.search(op.get_string("asm_string"))), None)


def is_global_proxy_fence(op: Op) -> bool:
    """Return whether `op` is an async proxy fence for global memory. Triton's own covers shared memory only."""
    return bool(_GLOBAL_PROXY_FENCE.search(op.get_string("asm_string")))


def get_pending_store_count(op: Op) -> int | None:
    """Return how many of the most recent TMA stores may still be pending after `op`.

    None unless `op` is a full wait: one that waits until the stores have been written to global memory.
    """
    if op.name == "ttng.async_tma_store_wait":
        return op.get_integer("pendings") if has_full_store_waits() and not op.get_flag("read_only") else None
    wait = STORE_WAIT.search(op.get_string("asm_string"))
    return int(wait[1]) if wait else None


def _list_tile_stores(module: Module) -> list[Op]:
    accesses = (access for access in find_accesses(module) if isinstance(access, TileAccess))
    return [access.op for access in accesses if access.kind is not AccessKind.LOAD]


def _completes_all_stores(op: Op) -> bool:
    return (op.get_integer("num") if op.name == "amdg.async_tdm_wait" else get_pending_store_count(op)) == 0


def find_stores_pending_at_release(module: Module) -> list[Op]:
    """Return the TMA and TDM stores from which some path reaches a release without a wait for all stores."""
    return [
        store
        for store in _list_tile_stores(module)
        if any(map(is_release_op, find_reachable_ops(module, {store}.__contains__, _completes_all_stores)))
    ]


def find_unreleased_stores(module: Module) -> list[Op]:
    """Return the TMA and TDM stores that no release covers, because no full wait can run between the two."""
    ops = list(module.top.walk())
    wait_indices = [
        index
        for index, op in enumerate(ops)
        if get_pending_store_count(op) is not None or op.name == "amdg.async_tdm_wait"
    ]
    last_release_index = max(
        (len(ops) if may_repeat(op) else index for index, op in enumerate(ops) if is_release_op(op)), default=0
    )
    return [
        op
        for op, index in ((store, ops.index(store)) for store in _list_tile_stores(module))
        if not any(
            index < wait_index < last_release_index or (may_repeat(op) and may_repeat(ops[wait_index]))
            for wait_index in wait_indices
        )
    ]


def is_spin_loop(loop: Op) -> bool:
    """Return whether `loop` polls and has no other writes. An atomic whose result is unused counts as a write."""
    if not loop.has_trait(Trait.WHILE) or not any(map(is_polling_op, loop.walk())):
        return False
    used_values = {operand for op in loop.walk() for operand in op.operands}
    accesses = filter(None, map(get_access, loop.walk()))
    return all(access.kind is AccessKind.LOAD or not used_values.isdisjoint(access.op.results) for access in accesses)


def _is_mutex_loop(loop: Op, later_ops: Sequence[Op]) -> bool:
    """Return whether `loop` only swaps 0 for a constant, in a word that one of `later_ops` sets to 0 again."""
    polls = list(filter(is_polling_op, loop.walk()))
    if len(polls) != 1 or not polls[0].has_trait(Trait.COMPARE_AND_SWAP):
        return False
    lock = MemoryOp(polls[0])
    updates = (MemoryOp(op) for op in later_ops if op.name == "tt.atomic_rmw")
    is_unlocked = any(update.pointer is lock.pointer and update.value.constant == 0 for update in updates)
    return is_unlocked and lock.expected.constant == 0 and bool(lock.value.constant)


def may_wait_for_programs(module: Module) -> bool:
    """Return whether a program may wait for one that has not started. The holder of a mutex has started."""
    ops, has_opaque_polls = list(module.top.walk()), bool(find_ordering_assembly(module) or find_opaque_ops(module))
    may_poll = has_opaque_polls or any(map(is_polling_op, ops))
    return any(
        op.name == "tt.atomic_poll"
        or (may_poll and op.has_trait(Trait.WHILE) and (has_opaque_polls or not _is_mutex_loop(op, ops[index:])))
        for index, op in enumerate(ops)
    )


def find_enclosing_spin_loop(op: Op) -> Op | None:
    """Return the outermost spin loop that contains `op`, if any."""
    return next(filter(is_spin_loop, reversed(list(op.iter_ancestors()))), None)


def has_iteration_counter(flow: Flow, loop: Op) -> bool:
    """Return whether the condition of the `scf.while` `loop` depends on a variable computed from its previous value."""
    condition_inputs = flow.find_data_dependencies([WhileOp(loop).condition])
    arithmetic_ops = (op for op in loop.walk() if op.name.startswith("arith.") and op.result in condition_inputs)
    return any(op.result in flow.find_data_dependencies(op.operands, is_polling_op) for op in arithmetic_ops)
