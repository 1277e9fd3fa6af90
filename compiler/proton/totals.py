"""Accumulates the summaries of a kernel's launches on the device that holds them, without synchronizing with it.

One small kernel does this after each launch, so it costs the host little, and a CUDA graph can capture it.
"""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.proton.device.buffer_layout import RECORD_COUNT_WORD
from tritonkit.compiler.proton.results import ScopeProfile
from tritonkit.compiler.proton.scopes import END_TIME_WORD, START_TIME_WORD, TAG_SHIFT, TraceSchema
from tritonkit.compiler.runtime.hooks.launch import dispatch_launch, get_kernel

_TILE_WORDS = 2048
_SPAN_SLOT_COUNT = 1024  # Launches that run concurrently must use different slots.
_LAUNCH_TOTALS = ("records", "dropped", "nanoseconds", "launches")
_RECORD_COUNT_WORD, _START_TIME_WORD, _END_TIME_WORD = map(
    tl.constexpr, (RECORD_COUNT_WORD, START_TIME_WORD, END_TIME_WORD)
)
_TAG_BITS, _TIME_BIAS = tl.constexpr(64 - TAG_SHIFT), tl.constexpr(1 << TAG_SHIFT)
# The rows of each scope's table, which has a column for each summary word.
_SIGNS, _CALLS, _OVERHEAD, _TABLE_ROWS = map(tl.constexpr, range(4))
# The rows of the table that follows those. `_IS_ROOT` has a column for each scope instead.
_IS_COUNTER, _RECORDS, _IS_ROOT = map(tl.constexpr, range(3))


class ProbeCost(NamedTuple):
    """The cycles that one reading adds to its enclosing scopes, by kind of point, and the measured clock rate."""

    once: float
    repeated: float
    cycles_per_ns: float


def subtract_readings(words: torch.Tensor, origin: torch.Tensor | int) -> torch.Tensor:
    """Return the signed difference `words - origin`, ignoring the tag bits. It is correct across a clock wraparound."""
    tag_bits = 64 - TAG_SHIFT
    return (words - origin) << tag_bits >> tag_bits


@triton.jit  # type: ignore[untyped-decorator]
def _load_table_row(tables: tl.tensor, scope: tl.tensor, row: tl.constexpr, WORDS: tl.constexpr) -> tl.tensor:
    return tl.load(tables + (scope * _TABLE_ROWS + row) * WORDS + tl.arange(0, WORDS)[None, :])


@triton.jit  # type: ignore[untyped-decorator]
def _compute_cycles(words: tl.tensor, executions: tl.tensor, tables: tl.tensor, scope: tl.tensor) -> tl.tensor:
    # Sums of clock readings wrap around, but their differences are exact.
    raw_cycles = tl.sum(words * _load_table_row(tables, scope, _SIGNS, words.shape[1]).to(tl.int64), 1)
    overhead = tl.sum(executions * _load_table_row(tables, scope, _OVERHEAD, words.shape[1]), 1)
    return tl.maximum(raw_cycles.to(tl.float64) - overhead, 0)


@triton.jit  # type: ignore[untyped-decorator]
def _add_span(
    rows: tl.tensor, row_starts: tl.tensor, is_valid: tl.tensor, span: tl.tensor, launch_sums: tl.tensor
) -> None:
    """Merge the times of these rows into `span`. The last program adds the launch's duration, and zeroes `span`."""
    origin = tl.load(rows + _END_TIME_WORD)
    end_words = tl.load(row_starts + _END_TIME_WORD, is_valid, 0)
    starts = (tl.load(row_starts + _START_TIME_WORD, is_valid, 0) - origin) << _TAG_BITS >> _TAG_BITS
    ends = (end_words - origin) << _TAG_BITS >> _TAG_BITS
    tl.atomic_max(span, tl.max(tl.where(end_words != 0, _TIME_BIAS - starts, 0)))
    tl.atomic_max(span + 1, tl.max(tl.where(end_words != 0, _TIME_BIAS + ends, 0)))
    if tl.atomic_add(span + 2, 1) == tl.num_programs(0) - 1:
        duration = tl.atomic_xchg(span, 0) + tl.atomic_xchg(span + 1, 0) - 2 * _TIME_BIAS
        tl.atomic_xchg(span + 2, 0)
        tl.atomic_add(launch_sums + 2, tl.maximum(duration, 0).to(tl.float64), sem="relaxed")
        tl.atomic_add(launch_sums + 3, 1.0, sem="relaxed")


@triton.jit(do_not_specialize=["rows", "row_count", "row_words", "slot", "word_count", "scope_count"])  # type: ignore[untyped-decorator]
def tritonkit_add_rows(
    rows: tl.tensor,
    row_count: tl.tensor,
    row_words: tl.tensor,
    slot: tl.tensor,
    tables: tl.tensor,
    sums: tl.tensor,
    extremes: tl.tensor,
    spans: tl.tensor,
    word_count: tl.tensor,
    scope_count: tl.tensor,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    indices, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WORDS)[None, :]
    row_starts, is_valid = rows + indices.to(tl.int64) * row_words, indices < row_count
    words = tl.load(row_starts[:, None] + columns, is_valid[:, None] & (columns < word_count), 0)
    is_counter = _load_table_row(tables, scope_count, _IS_COUNTER, WORDS) != 0
    executions = tl.where(is_counter, words, (words != 0).to(tl.int64)).to(tl.float64)
    lifetime = tl.zeros((ROWS,), tl.float64)
    for scope in range(scope_count):
        if tl.load(tables + (scope_count * _TABLE_ROWS + _IS_ROOT) * WORDS + scope) != 0:
            lifetime += _compute_cycles(words, executions, tables, scope)
    for scope in range(scope_count):
        calls = tl.sum(executions * _load_table_row(tables, scope, _CALLS, WORDS), 1)
        cycles = _compute_cycles(words, executions, tables, scope)
        tl.atomic_add(sums + 4 * scope, tl.sum(calls), sem="relaxed")
        tl.atomic_add(sums + 4 * scope + 1, tl.sum(cycles), sem="relaxed")
        tl.atomic_add(sums + 4 * scope + 2, tl.sum(tl.where(calls > 0, lifetime, 0)), sem="relaxed")
        tl.atomic_add(sums + 4 * scope + 3, tl.sum((calls > 0).to(tl.float64)), sem="relaxed")
        tl.atomic_min(extremes + 2 * scope, tl.min(tl.where(calls > 0, cycles, float("inf"))), sem="relaxed")
        tl.atomic_max(extremes + 2 * scope + 1, tl.max(cycles), sem="relaxed")
    launch_sums = sums + 4 * scope_count
    record_count = tl.sum(tl.sum(executions * _load_table_row(tables, scope_count, _RECORDS, WORDS), 1))
    stored_count = tl.sum(tl.load(row_starts + _RECORD_COUNT_WORD, is_valid, 0)).to(tl.float64)
    tl.atomic_add(launch_sums, record_count, sem="relaxed")
    tl.atomic_add(launch_sums + 1, record_count - stored_count, sem="relaxed")
    _add_span(rows, row_starts, is_valid, spans + 3 * slot, launch_sums)


def _build_tables(schema: TraceSchema, cost: ProbeCost, column_count: int) -> torch.Tensor:
    """Return what each summary word, or each execution that it counts, adds to each total."""
    tables = torch.zeros(len(schema.scopes) + 1, _TABLE_ROWS.value, column_count, dtype=torch.float64, device="cpu")
    *scope_tables, common = tables.numpy()
    for point in schema.points:
        common[_IS_COUNTER.value, point.word] = point.is_repeated
        common[_RECORDS.value, point.word] += point.is_repeated
        for scope in point.entered:
            scope_tables[scope][_CALLS.value, point.word] += 1
        for sign, scopes in () if point.is_repeated else ((-1, point.entered), (1, point.exited)):
            for scope in scopes:
                scope_tables[scope][_SIGNS.value, point.word] += sign
        for scope in set(point.open_scopes):
            scope_tables[scope][_OVERHEAD.value, point.word] += cost.repeated if point.is_repeated else cost.once
    for scope, word in schema.total_words.items():
        scope_tables[scope][_SIGNS.value, word] += 1
    common[_IS_ROOT.value, : len(schema.scopes)] = [scope.parent is None for scope in schema.scopes]
    return tables


class Totals:
    """The running totals of each scope of `schema`, with the probe `cost` subtracted. Any stream may add to them."""

    def __init__(self, schema: TraceSchema, cost: ProbeCost, device: torch.device) -> None:
        self._schema, self._slot = schema, 0
        scope_count = len(schema.scopes)
        column_count = triton.next_power_of_2(max(schema.summary_words, scope_count))
        self._rows_per_program = max(_TILE_WORDS // column_count, 1)
        # The calls, cycles, lifetimes and warps of each scope, and then `_LAUNCH_TOTALS`.
        sums = torch.zeros(4 * scope_count + len(_LAUNCH_TOTALS), dtype=torch.float64, device="cpu")
        extremes = torch.tensor([[torch.inf, 0]] * scope_count, dtype=torch.float64, device="cpu")
        spans = torch.zeros(_SPAN_SLOT_COUNT, 3, dtype=torch.int64, device="cpu")
        # A copy from the host is complete when it returns, so other streams need not wait for this one.
        tensors = [tensor.to(device) for tensor in (_build_tables(schema, cost, column_count), sums, extremes, spans)]
        _, self._sums, self._extremes, _ = tensors
        self._arguments = (*tensors, schema.summary_words, scope_count, self._rows_per_program, column_count)
        compiled: Any = tritonkit_add_rows.warmup(tensors[-1], 0, 0, 0, *self._arguments, grid=(1,))
        compiled._init_handles()
        self._kernel = get_kernel(compiled)

    def add_rows(self, rows: torch.Tensor, stream: int) -> None:
        """Enqueue the addition of `rows`, which must be contiguous, on the raw CUDA handle `stream`."""
        row_count, row_words = rows.shape
        self._slot = (self._slot + 1) % _SPAN_SLOT_COUNT
        grid = -(-row_count // self._rows_per_program), 1, 1
        arguments = rows, row_count, row_words, self._slot, *self._arguments
        dispatch_launch(Launch(self._kernel, grid, stream, (None, None, None), arguments))

    def copy_to_host(self) -> Totals:
        """Wait for the device, and return a copy whose results no later launch changes."""
        if self._sums.is_cuda:
            torch.cuda.synchronize(self._sums.device)
        snapshot = copy.copy(self)
        snapshot._sums, snapshot._extremes = self._sums.to("cpu", copy=True), self._extremes.to("cpu", copy=True)
        return snapshot

    def read_results(self) -> tuple[list[ScopeProfile], dict[str, int]]:
        """Wait for the device. Return the profile of each scope, and the fields `_LAUNCH_TOTALS` of `KernelProfile`."""
        snapshot, scopes = self.copy_to_host(), []
        *scope_sums, launch_sums = snapshot._sums.view(-1, 4).tolist()
        for (name, parent, source), (calls, cycles, lifetime, warp_count), (least, most) in zip(
            self._schema.scopes, scope_sums, snapshot._extremes.tolist(), strict=True
        ):
            file, line = source or (None, None)
            share = min(cycles / lifetime, 1) if lifetime else 0
            scopes.append(
                ScopeProfile(
                    name, parent, file, line, int(calls), int(warp_count), cycles, share, min(least, most), most
                )
            )
        return scopes, dict(zip(_LAUNCH_TOTALS, map(int, launch_sums), strict=True))
