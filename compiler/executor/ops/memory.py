"""Loads, stores and atomics through pointers, and ops that depend on the running program."""

from typing import Any

import numpy as np

from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.executor.buffers import write_view
from tritonkit.compiler.executor.machine import Program
from tritonkit.compiler.executor.registry import CallKind, Function, implements
from tritonkit.compiler.executor.scheduler import Coroutine, Wait
from tritonkit.compiler.executor.values import Array, broadcast_value, count_true, to_bits, to_dtype
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.ops import MemoryOp


class AssertionFailed(KernelFailed):
    def __init__(self, op: Op, program: Program) -> None:
        super().__init__(f"device assertion failed in program {program.id}: {op.get_string('message')}")


def _get_active_mask(mask: Any, shape: tuple[int, ...]) -> Any:
    """Return `mask` broadcast to `shape`, or None if every element is active."""
    return None if mask is None or count_true(mask) == mask.size else broadcast_value(mask, shape)


def _gather_active(value: Any, shape: tuple[int, ...], active: Any) -> Array:
    """Return the active elements of `value` as a flat array."""
    if not shape and active is None:
        return np.array(value, ndmin=1)
    elements = np.asarray(broadcast_value(value, shape))
    return elements.reshape(-1) if active is None else elements[active]


def _scatter_active(values: Array, shape: tuple[int, ...], active: Any, other: Any = None) -> Any:
    """Return a tensor with `values` in its active elements, and `other` or zero in the rest."""
    if active is None:
        return values.reshape(shape) if shape else values[0]
    result = np.zeros(shape, values.dtype) if other is None else np.full(shape, other, values.dtype)
    result[active] = values
    return result[()]


@implements("tt.load", "tt.atomic_load", call_kind=CallKind.PROGRAM)
def _build_load(op: Op) -> Function:
    pointer_type = MemoryOp(op).pointer.type
    shape, dtype = pointer_type.shape, to_dtype(pointer_type.pointee)

    def load(program: Program, pointer: Any, mask: Any = None, other: Any = None) -> Any:
        active = _get_active_mask(mask, shape)
        return _scatter_active(
            program.read_global(op, _gather_active(pointer, shape, active), dtype), shape, active, other
        )

    return load


@implements("ttg.async_copy_global_to_local", call_kind=CallKind.PROGRAM)
def _build_async_copy(op: Op) -> Function:
    load = _build_load(op)
    return lambda program, pointer, buffer, *mask_and_other: write_view(buffer, load(program, pointer, *mask_and_other))


@implements("tt.store", "tt.atomic_store", call_kind=CallKind.PROGRAM)
def _build_store(op: Op) -> Function:
    shape = MemoryOp(op).pointer.type.shape

    def store(program: Program, pointer: Any, value: Any, mask: Any = None) -> None:
        active = _get_active_mask(mask, shape)
        program.write_global(op, _gather_active(pointer, shape, active), _gather_active(value, shape, active))

    return store


def apply_in_order(ufunc: np.ufunc | None, elements: Array, indices: Array, operands: Array) -> Array:
    """Apply `ufunc` sequentially to `elements[indices]` and `operands`, and return the old value at each step.

    If `ufunc` is None, the operation is an exchange.
    """
    if len(indices) == 1 or (indices[1:] > indices[:-1]).all():
        old = elements[indices]
        elements[indices] = ufunc(old, operands) if ufunc else operands
        return old
    # `history` has one row per element: its initial value, then its operands in order.
    unique_indices, row, counts = np.unique(indices, return_inverse=True, return_counts=True)
    rank = np.empty_like(row)
    rank[np.argsort(row, kind="stable")] = np.arange(len(row)) - np.repeat(np.cumsum(counts) - counts, counts)
    history = np.zeros((len(unique_indices), counts.max() + 1), elements.dtype)
    history[:, 0], history[row, rank + 1] = elements[unique_indices], operands
    history = ufunc.accumulate(history, 1, history.dtype) if ufunc else history
    elements[unique_indices] = history[np.arange(len(unique_indices)), counts]
    return history[row, rank]


def compare_and_swap_in_order(elements: Array, indices: Array, expected: Array, desired: Array) -> Array:
    """Perform the compare-and-swaps sequentially, and return the old value at each step."""
    old = np.empty(len(indices), elements.dtype)
    for lane, index in enumerate(indices.tolist()):
        old[lane] = elements[index]
        if old[lane] == expected[lane]:
            elements[index] = desired[lane]
    return old


def combine_atomically(program: Program, op: Op, ufunc: np.ufunc | None, addresses: Array, operands: Array) -> Array:
    old = np.zeros(operands.shape, operands.dtype)
    program.update_global(
        op,
        addresses,
        old,
        lambda elements, indices, selection: apply_in_order(ufunc, elements, indices, operands[selection]),
    )
    return old


# By `atomic_rmw_op`: and, or, xor, add, fadd, max, min, umax, umin, exchange.
_ATOMIC_UFUNCS = [np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.add, np.add, *[np.maximum, np.minimum] * 2, None]
_UNSIGNED_MAX, _UNSIGNED_MIN = 8, 9


def get_atomic_function(op: Op) -> tuple[np.ufunc | None, bool]:
    """Return the ufunc of the `tt.atomic_rmw` `op`, or None for an exchange, and whether its operands are unsigned."""
    code = op.get_integer("atomic_rmw_op")
    return _ATOMIC_UFUNCS[code - 1], code in (_UNSIGNED_MAX, _UNSIGNED_MIN)


@implements("tt.atomic_rmw", call_kind=CallKind.PROGRAM)
def _build_atomic_rmw(op: Op) -> Function:
    shape, (ufunc, is_unsigned) = op.result.type.shape, get_atomic_function(op)

    def update(program: Program, pointer: Any, value: Any, mask: Any = None) -> Any:
        active = _get_active_mask(mask, shape)
        operands = _gather_active(to_bits(value) if is_unsigned else value, shape, active)
        old = combine_atomically(program, op, ufunc, _gather_active(pointer, shape, active), operands)
        return _scatter_active(old.view(value.dtype), shape, active)

    return update


@implements("tt.atomic_cas", call_kind=CallKind.PROGRAM)
def _build_atomic_cas(op: Op) -> Function:
    shape = op.result.type.shape

    def swap(program: Program, pointer: Any, compared: Any, value: Any) -> Any:
        expected, desired = _gather_active(to_bits(compared), shape, None), _gather_active(to_bits(value), shape, None)

        def apply(elements: Array, indices: Array, selection: Any) -> Array:
            return compare_and_swap_in_order(elements, indices, expected[selection], desired[selection])

        old = expected.copy()  # A suppressed swap appears to succeed, so that an out-of-bounds lock cannot hang.
        program.update_global(op, _gather_active(pointer, shape, None), old, apply)
        return _scatter_active(old.view(value.dtype), shape, None)

    return swap


@implements("tt.atomic_poll", call_kind=CallKind.COROUTINE)
def _build_atomic_poll(op: Op) -> Function:
    load, itemsize = _build_load(op), MemoryOp(op).pointer.type.pointee.itemsize

    def poll(program: Program, pointer: Any, expected: Any, timeout: Any = None) -> Coroutine:
        change_count = None
        program.machine.watch_addresses(pointer, itemsize)
        while not (matched := load(program, pointer) == expected).all():
            if timeout is not None and change_count == program.machine.change_count:
                break
            change_count = program.machine.change_count
            yield [Wait(program, op)] if timeout is None else []
        return matched

    return poll


@implements("tt.get_program_id", "tt.get_num_programs", call_kind=CallKind.PROGRAM)
def _build_grid_query(op: Op) -> Function:
    axis = op.get_integer("axis")
    if op.name == "tt.get_program_id":
        return lambda program: np.int32(program.id[axis])
    return lambda program: np.int32(program.machine.grid[axis])


@implements("tt.assert", call_kind=CallKind.PROGRAM)
def _build_assert(op: Op) -> Function:
    def check(program: Program, condition: Any) -> None:
        if not condition.all():
            raise AssertionFailed(op, program)

    return check


@implements("tt.print", call_kind=CallKind.PROGRAM)
def _build_print(op: Op) -> Function:
    prefix, is_hex = op.get_string("prefix"), op.get_flag("hex")

    def format_element(value: Any, is_signed: int) -> str:
        if is_hex:
            return f"{int(to_bits(value)):#0{2 + 2 * value.itemsize}x}"
        return str(int(value if is_signed else to_bits(value))) if value.dtype.kind in "ib" else f"{float(value):f}"

    def print_values(program: Program, *values: Any) -> None:
        if not values:
            print(f"pid {program.id}{prefix}")
        for value, operand, is_signed in zip(values, op.operands, op.get_integers("isSigned"), strict=True):
            for index, element in np.ndenumerate(broadcast_value(value, operand.type.shape)):
                print(
                    f"pid {program.id} idx ({', '.join(map(str, index))}){prefix}{format_element(element, is_signed)}"
                )

    return print_values
