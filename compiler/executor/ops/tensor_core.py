"""Blackwell's tcgen05 matrix multiplications and copies."""

from typing import Any

from tritonkit.compiler.executor.buffers import read_view, write_view
from tritonkit.compiler.executor.machine import Program
from tritonkit.compiler.executor.ops.barriers import count_arriving_blocks, update_barrier
from tritonkit.compiler.executor.ops.scaled import build_dequantizer
from tritonkit.compiler.executor.ops.tensors import multiply_accumulate
from tritonkit.compiler.executor.registry import CallKind, Function, implements, make_unsupported_error
from tritonkit.compiler.executor.values import Array, to_bits
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.ops import MmaOp


def _build_operand_decoder(op: Op) -> Function:
    """Return a function that computes the matrices A and B from the operand buffers and any scales."""
    if op.name == "ttng.tc_gen5_mma":
        return (lambda a, b: (to_bits(a), to_bits(b))) if op.get_flag("is_unsigned") else lambda a, b: (a, b)
    decode_a, decode_b = (build_dequantizer(op.get_integer(key)) for key in ("a_type", "b_type"))
    row_count, column_count = MmaOp(op).accumulator.type.shape
    return lambda a, b, a_scales, b_scales: (
        decode_a(a, a_scales, len(a) == row_count),
        decode_b(b.T, b_scales, len(b.T) == column_count).T,
    )


@implements("ttng.tc_gen5_mma", "ttng.tc_gen5_mma_scaled", call_kind=CallKind.PROGRAM)
def _build_mma(op: Op) -> Function:
    mma = MmaOp(op)
    token, scales = mma.get_values("token"), mma.get_values("a_scale", "b_scale")
    decode_operands, arrival_counts = (
        _build_operand_decoder(op),
        [count_arriving_blocks(op, barrier) for barrier in mma.barriers],
    )

    def multiply(program: Program, a: Array, b: Array, accumulator: Array, *rest: Any) -> None:
        use_accumulator, is_enabled, *barrier_operands = rest[len(token) + len(scales) :]
        if is_enabled:
            left, right = decode_operands(*map(read_view, (a, b, *rest[len(token) :][: len(scales)])))
            write_view(accumulator, multiply_accumulate(left, right, read_view(accumulator), use_accumulator))
            for barrier_view, predicate, count in zip(
                barrier_operands[: len(arrival_counts)],
                barrier_operands[len(arrival_counts) :],
                arrival_counts,
                strict=True,
            ):
                if predicate:
                    update_barrier(program, barrier_view, count)

    return multiply


@implements("ttng.tmem_copy", call_kind=CallKind.PROGRAM)
def _build_tmem_copy(op: Op) -> Function:
    source_value, target_value, *barrier_values = op.operands
    if source_value.type.shape != target_value.type.shape:
        raise make_unsupported_error("a copy to tensor memory that changes the shape")
    arrival_counts = [count_arriving_blocks(op, barrier) for barrier in barrier_values]

    def copy(program: Program, source: Array, target: Array, *barriers: Array) -> None:
        write_view(target, read_view(source))
        for barrier_view, count in zip(barriers, arrival_counts, strict=True):
            update_barrier(program, barrier_view, count)

    return copy
