"""mbarrier ops. An asynchronous operation completes when it is issued.

A cluster runs as one program, which uses the barriers of the cluster's first block.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonkit.compiler.analysis.clusters import Cluster, get_arrival_count
from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.executor.buffers import read_view, write_view
from tritonkit.compiler.executor.machine import Program
from tritonkit.compiler.executor.registry import CallKind, Function, implements, no_op, register_functions
from tritonkit.compiler.executor.scheduler import Coroutine, Wait
from tritonkit.compiler.executor.values import Array
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import MbarrierOp
from tritonkit.compiler.ir.types import I1


@dataclass
class _Barrier:
    expected_arrivals: int
    pending_arrivals: int
    pending_bytes: int = 0
    phase: int = 0


def _get_barrier(program: Program, barrier_view: Array) -> _Barrier:
    """Return the state of an mbarrier. Its word in shared memory holds its index in `program.barriers`."""
    index = read_view(barrier_view).item(0)
    if not 0 <= index < len(program.barriers):
        raise KernelFailed(f"program {program.id} used an uninitialized mbarrier")
    barrier: _Barrier = program.barriers[index]
    return barrier


def update_barrier(program: Program, barrier_view: Array, arrivals: int = 0, pending_bytes: int = 0) -> None:
    """Record `arrivals` and add `pending_bytes`. The phase flips when no arrival and no byte is pending."""
    barrier = _get_barrier(program, barrier_view)
    barrier.pending_arrivals -= arrivals
    barrier.pending_bytes += pending_bytes
    if barrier.pending_arrivals == 0 and barrier.pending_bytes == 0:
        barrier.pending_arrivals, barrier.phase = barrier.expected_arrivals, barrier.phase ^ 1
    program.machine.change_count += 1


def count_arriving_blocks(op: Op, barrier: Value) -> int:
    """Return the number of blocks whose `op` arrives on `barrier` in the cluster's first block."""
    return sum(route.target == 0 for route in Cluster(op.module).get_arrival_routes(op, barrier))


@implements("ttng.init_barrier", call_kind=CallKind.PROGRAM)
def _build_init_barrier(op: Op) -> Function:
    count = Cluster(op.module).get_expected_arrival_count(op)

    def initialize(program: Program, barrier_view: Array) -> None:
        write_view(barrier_view, len(program.barriers))
        program.barriers.append(_Barrier(count, count))

    return initialize


@implements(
    "ttng.barrier_expect",
    "ttng.arrive_barrier",
    "ttng.tc_gen5_commit",
    "ttng.async_copy_mbarrier_arrive",
    call_kind=CallKind.PROGRAM,
)
def _build_arrive(op: Op) -> Function:
    block_count, is_predicated = (
        count_arriving_blocks(op, MbarrierOp(op).barrier),
        any(operand.type == I1 for operand in op.operands),
    )
    count, byte_count = block_count * get_arrival_count(op), block_count * op.get_integer("size")
    return lambda program, barrier_view, *rest: (
        update_barrier(program, barrier_view, count, byte_count) if not is_predicated or rest[0] else None
    )


@implements("ttng.wait_barrier", call_kind=CallKind.COROUTINE)
def _build_wait_barrier(op: Op) -> Function:
    is_predicated = MbarrierOp(op).predicate is not None

    def wait(program: Program, barrier_view: Array, phase: Any, *rest: Any) -> Coroutine:
        if not is_predicated or rest[0]:
            while _get_barrier(program, barrier_view).phase == phase & 1:
                yield [Wait(program, op)]

    return wait


@implements("ttng.async_shared_store", call_kind=CallKind.PROGRAM)
def _build_async_store(op: Op) -> Function:
    _, buffer, barrier = op.operands
    cluster = Cluster(op.module)
    byte_count = cluster.get_bytes_per_block(buffer.type) << cluster.get_barrier_sharing_mask(barrier).bit_count()

    def store(program: Program, value: Any, buffer_view: Array, barrier_view: Array) -> None:
        write_view(buffer_view, value)
        update_barrier(program, barrier_view, pending_bytes=-byte_count)

    return store


@implements("ttng.clc_try_cancel", call_kind=CallKind.PROGRAM)
def _build_try_cancel(op: Op) -> Function:
    """Launch control may always fail to cancel a program, and here it always does."""
    byte_count = 16 << Cluster(op.module).get_barrier_sharing_mask(op.operands[1]).bit_count()
    return lambda program, _, barrier_view: update_barrier(program, barrier_view, pending_bytes=-byte_count)


register_functions(
    {
        "ttng.clc_load_result": no_op,
        "ttng.clc_is_canceled": lambda _: np.False_,
        "ttng.clc_get_program_id": lambda _: np.int32(0),
    }
)
