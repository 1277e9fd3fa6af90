"""Caches whose entries each cover a range of inputs, so that a launch with new sizes or addresses repeats no analysis.

The input is a nested tuple of integers. On a miss the function runs on traced integers, and the trace compiles to a
*guard*: a function that tests an input against the trace's conditions and recomputes the outputs.

A `GeneralCache` traces every integer, so it seldom misses, but its guards are long. A `GuardedCache` traces only the
*dynamic* integers, which have differed between two inputs, and compares the *static* ones for equality. If its function
calls a `GeneralCache`, a miss only *specializes* a general guard for the static integers.
"""

from __future__ import annotations

import contextlib
import functools
import io
import math
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tritonkit.compiler.analysis.integer.codegen import ExpressionWriter
from tritonkit.compiler.analysis.integer.expressions import LinearExpression
from tritonkit.compiler.analysis.integer.tracing import (
    Condition,
    Trace,
    TracedInteger,
    call_untraced,
    get_present_value,
    normalize_expression,
)
from tritonkit.compiler.compat.caching import DiskCacheEntry, compute_source_digest
from tritonkit.compiler.compat.codegen import FunctionPickler, compile_function, format_tuple

type _Entry[Result] = tuple[Result, tuple[Any, ...]]  # The result of a cached function, and its integer outputs.
type _Guard[Result] = Callable[[Any], _Entry[Result] | None]
type _Path = tuple[int, ...]

_MAX_ENTRIES = 32
_IMMEDIATE_SPECIALIZATIONS = 4
_SPECIALIZATION_PERIOD = 16  # In misses. One specialization costs about as much as that many general guards.
_MISMATCH_ERRORS = "(ArithmeticError, TypeError, ValueError)"  # Of a zero divisor, or an input with another structure.


def _iter_leaves(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _iter_leaves(item, (*path, index))
    else:
        yield path, value


def _find_dynamic_paths(previous: dict[_Path, Any], leaves: dict[_Path, Any]) -> set[_Path]:
    return {path for path, value in leaves.items() if previous.get(path, value) != value}


def _merge_conditions(conditions: Iterable[Condition]) -> dict[LinearExpression, tuple[float, float, set[int]]]:
    """Return the inclusive bounds and the excluded values of each normalized expression in `conditions`."""
    merged: dict[LinearExpression, tuple[float, float, set[int]]] = {}
    for expression, low, high in dict.fromkeys(conditions):
        (key, factor), constant = normalize_expression(expression), expression.constant
        key_low, key_high, excluded_values = merged.get(key) or (-math.inf, math.inf, set())
        if low is None and high is None and not constant % factor:
            excluded_values.add(-constant // factor)
        if factor < 0:
            low, high = high, low
        merged[key] = (
            key_low if low is None else max(key_low, -((constant - low) // factor)),
            key_high if high is None else min(key_high, (high - constant) // factor),
            excluded_values,
        )
    return merged


class _GuardBuilder:
    def __init__(self, inputs: tuple[Any, ...], dynamic_paths: set[_Path] | None) -> None:
        """If `dynamic_paths` is None, the guard is general: it has soft conditions, and accepts traced integers."""
        self._trace, self._writer, self._namespace = Trace(), ExpressionWriter(), dict[str, Any]()
        self._is_general = dynamic_paths is None
        self._dynamic_prefixes = {path[:length] for path in dynamic_paths or () for length in range(len(path) + 1)}
        self._static_inputs: dict[str, Any] = {}
        self._pattern, self.traced_inputs = self._trace_inputs(inputs, ())

    def _trace_inputs(self, value: Any, path: _Path) -> tuple[str, Any]:
        """Return the assignment target that unpacks `value`, and `value` with its dynamic integers traced."""
        name = "x" + "x".join(map(str, path))
        is_dynamic = self._is_general or path in self._dynamic_prefixes
        if is_dynamic and value and isinstance(value, tuple):
            items = [self._trace_inputs(item, (*path, index)) for index, item in enumerate(value)]
            return format_tuple(pattern for pattern, _ in items), tuple(item for _, item in items)
        if is_dynamic and isinstance(value, int):
            return name, self._trace.create_input(name, value)
        self._static_inputs[name] = value
        return name, value

    def _emit_constant(self, value: object) -> str:
        self._namespace[name := f"c{len(self._namespace)}"] = value
        return name

    def _emit_value(self, value: Any) -> str:
        if isinstance(value, tuple):
            return format_tuple(map(self._emit_value, value))
        return self._writer.emit_sum(value.expression) if isinstance(value, TracedInteger) else repr(value)

    def _iter_comparisons(self, conditions: Iterable[Condition], template: str = "{}") -> Iterator[str]:
        for key, (low, high, excluded_values) in _merge_conditions(conditions).items():
            excluded_values = {value for value in excluded_values if low <= value <= high}
            if not excluded_values and (low, high) == (-math.inf, math.inf):
                continue
            text = template.format(self._writer.emit_sum(key))
            if low == high:
                yield f"{text} == {low}"
            elif low > -math.inf or high < math.inf:
                yield f"{low} <= " * (low > -math.inf) + text + f" <= {high}" * (high < math.inf)
            if excluded_values:
                yield f"{text} not in {tuple(excluded_values)}"

    def _iter_conditions(self) -> Iterator[str]:
        trace = self._trace
        yield f"{format_tuple(self._static_inputs)} == {self._emit_constant(tuple(self._static_inputs.values()))}"
        yield from self._iter_comparisons(trace.conditions)
        for function, arguments, result in trace.calls:
            callee = self._emit_constant(functools.partial(call_untraced, function) if self._is_general else function)
            yield f"{callee}{self._emit_value(arguments)} == {self._emit_constant(result)}"
        if self._is_general:  # A specialized guard omits these, so that a dynamic integer selects fewer results.
            yield from self._iter_comparisons(trace.soft_conditions, self._emit_constant(get_present_value) + "({})")

    def compile_guard(self, result: object, outputs: tuple[Any, ...]) -> Callable[..., Any]:
        lines = self._writer.lines
        lines.append(f"{self._pattern} = inputs")
        for condition in self._iter_conditions():
            lines.append(f"if not {condition}: return None")
        lines.append(f"return {self._emit_constant(result)}, {self._emit_value(outputs)}")
        body = ["try:", *(f" {line}" for line in lines), f"except {_MISMATCH_ERRORS}: return None"]
        return compile_function("inputs", body, self._namespace)


class GeneralCache[Result]:
    """Caches one pure function, which returns a result with no traced integer in use, and a tuple of integers.

    `disk_key` identifies the function in the disk cache. Its entries are stored there if `is_storable(result)`.
    """

    def __init__(self, disk_key: str, is_storable: Callable[[Result], bool] = lambda _: True) -> None:
        self.miss_count, self._is_storable = 0, is_storable
        self._disk_key = f"{compute_source_digest()} {sys.version} {disk_key}"
        self._guards: list[_Guard[Result]] = self._load_guards()

    def _open_file(self) -> DiskCacheEntry:
        return DiskCacheEntry("general_guards.pickle", self._disk_key)

    def _load_guards(self) -> list[_Guard[Result]]:
        with contextlib.suppress(Exception):  # A damaged file can raise any error, and only costs an analysis.
            if content := self._open_file().read():
                return list(pickle.loads(content))
        return []

    def _store_guard(self, guard: _Guard[Result]) -> None:
        with contextlib.suppress(Exception):  # The guard is already in memory, so the launch does not depend on this.
            FunctionPickler(content := io.BytesIO()).dump([guard, *self._load_guards()][:_MAX_ENTRIES])
            self._open_file().write(content.getvalue())

    def get(self, inputs: tuple[Any, ...], function: Callable[[Any], _Entry[Result]]) -> _Entry[Result]:
        """Return `function(inputs)`. If `inputs` has traced integers, their trace gets the entry's conditions."""
        values = get_present_value(inputs)
        if not (guard := next((guard for guard in self._guards if guard(values)), None)):
            self.miss_count += 1
            builder = _GuardBuilder(values, None)
            result, outputs = function(builder.traced_inputs)
            guard = builder.compile_guard(result, outputs)
            self._guards = [guard, *self._guards[: _MAX_ENTRIES - 1]]
            if self._is_storable(result):
                self._store_guard(guard)
        entry = guard(inputs)
        assert entry, "a guard rejects the traced form of inputs that it accepts"
        return entry


class GuardedCache[Result]:
    """Caches one function like those of a `GeneralCache`.

    `has_general_cache` says that the function calls one, so that a rare input is cheaper without an entry.
    """

    def __init__(self, *, has_general_cache: bool = False) -> None:
        self.miss_count, self._period = 0, _SPECIALIZATION_PERIOD if has_general_cache else 1
        self._guards: list[_Guard[Result]] = []  # Most recently used first.
        self._leaves: dict[_Path, Any] = {}
        self._dynamic_paths: set[_Path] = set()

    def find(self, inputs: tuple[Any, ...]) -> _Entry[Result] | None:
        """Return the result and the outputs for `inputs`, if an entry covers them."""
        guards = self._guards
        for guard in guards:
            if entry := guard(inputs):
                if guard is not guards[0]:
                    self._guards = [guard, *(other for other in guards if other is not guard)]
                return entry
        return None

    def add(self, inputs: tuple[Any, ...], function: Callable[[Any], _Entry[Result]]) -> _Entry[Result]:
        """Return `function(inputs)`, and add an entry for all inputs that take the same branches, if one is due."""
        leaves = dict(_iter_leaves(inputs))
        self._dynamic_paths |= _find_dynamic_paths(self._leaves, leaves)
        self._leaves |= leaves
        self.miss_count += 1
        if self.miss_count > _IMMEDIATE_SPECIALIZATIONS and self.miss_count % self._period:
            return function(inputs)
        builder = _GuardBuilder(inputs, self._dynamic_paths)
        result, outputs = function(builder.traced_inputs)
        self._guards = [builder.compile_guard(result, outputs), *self._guards[: _MAX_ENTRIES - 1]]
        return result, get_present_value(outputs)
