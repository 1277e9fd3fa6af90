"""Generates straight-line NumPy code that computes a kernel's scalars for all programs and loop iterations at once.

An array's last axis is the program, and each enclosing loop adds an axis in front. A value that does not vary along an
axis is broadcast, and one that is the same for the whole launch is a NumPy scalar.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonkit.compiler.analysis.integer.codegen import ExpressionWriter
from tritonkit.compiler.compat.arguments import get_base_tensor
from tritonkit.compiler.executor.memory import Region
from tritonkit.compiler.executor.values import Array

_MAX_EXECUTIONS = 1 << 22  # Of one op, over all programs.


class EvaluationError(Exception):
    """The generated code cannot represent this launch's values."""


@dataclass(frozen=True)
class Variable:
    """A variable of the generated code, which has `rank` axes. Its operators emit code."""

    writer: ArrayWriter
    name: str
    rank: int

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: Operand) -> Operand:
        return self if other == 0 else self.writer.emit_value("{} + {}", self, other)

    def __sub__(self, other: Operand) -> Operand:
        return self if other == 0 else self.writer.emit_value("{} - {}", self, other)

    def __rsub__(self, other: int) -> Operand:
        return self.writer.emit_value("{} - {}", other, self)

    def __mul__(self, other: Operand) -> Operand:
        return 0 if other == 0 else self if other == 1 else self.writer.emit_value("{} * {}", self, other)

    def __and__(self, other: Operand) -> Operand:
        """Return the conjunction of two booleans."""
        return self if other is True else self.writer.emit_value("{} & {}", self, other)

    __radd__, __rmul__, __rand__ = __add__, __mul__, __and__


type Operand = Variable | int


def get_rank(operand: Operand) -> int:
    return operand.rank if isinstance(operand, Variable) else 0


class ArrayWriter(ExpressionWriter):
    """Emits each distinct expression once, so partitions share the values that they all compute."""

    def emit_value(self, template: str, *operands: Operand, rank: int | None = None) -> Variable:
        """Return the variable of `template` applied to `operands`. By default it has their highest rank."""
        name = self.bind_expression(template.format(*operands))
        return Variable(self, name, max(map(get_rank, operands), default=0) if rank is None else rank)

    def format_function_body(self, result: str) -> str:
        """Return the code that returns `result`. It frees each array after its last use, which avoids page faults."""
        lines = [*self.lines, f"return {result}"]
        last_uses = {name: index for index, line in enumerate(lines) for name in re.findall(r"\bv\d+", line)}
        suffixes = defaultdict[int, str](str)
        for name, index in last_uses.items():
            suffixes[index] += f"; del {name}" * (index < len(self.lines))
        return "\n".join(line + suffixes[index] for index, line in enumerate(lines))


def _list_programs(grid: tuple[int, int, int]) -> Array:
    if (program_count := grid[0] * grid[1] * grid[2]) > _MAX_EXECUTIONS:
        raise EvaluationError
    return np.arange(program_count, dtype=np.int32)


def _divide_toward_zero(dividend: Any, divisor: Any) -> Any:
    if dividend.min(initial=0) == divisor.min(initial=0) == 0:
        return dividend // divisor  # NumPy vectorizes this for a scalar divisor, but not `fmod`.
    return (dividend - np.fmod(dividend, divisor)) // divisor


def _count_trips(start: Any, stop: Any, step: Any, is_active: Array) -> Array:
    if step.min(initial=1) <= 0 and (is_active & (step <= 0)).any():
        raise EvaluationError
    trip_counts: Array = np.maximum(-((np.int64(start) - stop) // step), 0) * is_active
    return trip_counts


def _list_iterations(trip_counts: Array) -> Array:
    """Return the iteration numbers of a loop, along a new first axis."""
    if trip_counts.size * (count := int(trip_counts.max(initial=0))) > _MAX_EXECUTIONS:
        raise EvaluationError
    return np.arange(count, dtype=np.int32).reshape(count, *[1] * trip_counts.ndim)


def _build_history(initial: Any, yielded: Any, iterations: Array) -> Array:
    """Return a loop-carried value before each of `iterations`, and after the last one."""
    _, *shape = np.broadcast_shapes(initial.shape, yielded.shape, (1, *iterations.shape[1:]))
    history = np.empty((len(iterations) + 1, *shape), initial.dtype)
    history[0], history[1:] = initial, yielded
    return history


def _find_active_iterations(is_active: Array) -> slice:
    """Return the iterations of the outermost loop, from the first to the last one with an active execution."""
    (indices,) = np.nonzero(is_active.any(axis=(*range(is_active.ndim - 2), -1)))
    return slice(indices[0], indices[-1] + 1) if indices.size else slice(0, 0)


def _select_iterations(value: Array, iterations: slice) -> Array:
    return value[..., iterations, :] if value.shape[-2] > 1 else value


def _require_no_overflow(base: Any, extent: Any, bits: int) -> None:
    if max(int(np.max(base, initial=0)), -int(np.min(base, initial=0))) + int(np.max(extent)) >= 1 << bits - 1:
        raise EvaluationError


def _copy_elements(argument: Any, dtype: type) -> tuple[Array, int]:
    """Return a host copy of the storage of `argument`, and the index of the argument's first element in it."""
    if (tensor := get_base_tensor(argument)) is None:
        raise EvaluationError
    region = Region(tensor.untyped_storage(), is_private=True)
    if not (elements := region.get_elements(np.dtype(dtype))).size:
        raise EvaluationError
    return elements.copy(), (tensor.data_ptr() - region.start) // elements.itemsize


def _load_elements(storage: tuple[Array, int], byte_offsets: Any) -> Any:
    """Return the elements at `byte_offsets`. One out of bounds is of an inactive execution, or GSan reports it."""
    elements, first_index = storage
    return elements.take(first_index + byte_offsets // elements.itemsize, mode="clip")


RUNTIME_FUNCTIONS: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("bool", "int8", "int16", "int32", "int64")},
    **{name: getattr(np, name) for name in ("maximum", "minimum", "ones_like", "take_along_axis", "where")},
    **{
        function.__name__.lstrip("_"): function
        for function in (
            _list_programs,
            _divide_toward_zero,
            _count_trips,
            _list_iterations,
            _build_history,
            _find_active_iterations,
            _select_iterations,
            _require_no_overflow,
            _copy_elements,
            _load_elements,
        )
    },
}
"""The globals of the generated code."""
