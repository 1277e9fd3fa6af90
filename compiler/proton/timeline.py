"""Decodes the rows of one launch into slices on a common time base."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tritonkit.compiler.proton.device.buffer_layout import RECORD_COUNT_WORD, BufferShape
from tritonkit.compiler.proton.results import MAX_SPANS, SLICE_DTYPE, SPAN_DTYPE
from tritonkit.compiler.proton.scopes import END_TIME_WORD, START_TIME_WORD, TAG_SHIFT, TraceSchema
from tritonkit.compiler.proton.totals import subtract_readings

_MIN_RATE_FIT_NS = 20_000  # The device-wide timer is too coarse to fit the clock rate over a shorter span.


class Timeline(NamedTuple):
    slices: NDArray[Any]
    spans: NDArray[Any]
    warp_counts: tuple[int, int]  # The number of warps in `slices`, and the number sampled in the launch.


class _Readings(NamedTuple):
    """Parallel arrays with one element for each clock reading."""

    row: NDArray[Any]
    point: NDArray[Any]
    cycles: NDArray[Any]


def _get_tag(words: torch.Tensor) -> torch.Tensor:
    return words >> TAG_SHIFT & (1 << 64 - TAG_SHIFT) - 1


def _collect_readings(
    schema: TraceSchema, rows: torch.Tensor, record_counts: torch.Tensor, origins: torch.Tensor
) -> _Readings:
    """Return every stored reading, sorted by row and then by time. Cycles are relative to each row's origin."""
    unrepeated_points = [index for index, point in enumerate(schema.points) if not point.is_repeated]
    summary = rows[:, [schema.points[index].word for index in unrepeated_points]]
    records = rows[:, schema.summary_words : schema.summary_words + int(record_counts.max())]
    is_valid = torch.cat([summary != 0, torch.arange(records.shape[1], device=rows.device) < record_counts[:, None]], 1)
    points = torch.cat([torch.tensor(unrepeated_points, device=rows.device).expand_as(summary), _get_tag(records)], 1)[
        is_valid
    ].numpy()
    cycles = subtract_readings(torch.cat([summary, records], 1), origins[:, None])[is_valid].numpy()
    row = is_valid.nonzero()[:, 0].numpy()
    order = np.lexsort((cycles, row))
    return _Readings(row[order], points[order], cycles[order])


def _pair_scope_edges(schema: TraceSchema, readings: _Readings, scope: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the indices of the readings that start and end each call of `scope`.

    A call is omitted if either of its readings was dropped.
    """
    enters = np.array([scope in point.entered for point in schema.points])
    exits = np.array([scope in point.exited for point in schema.points])
    # A point that both enters and exits an empty scope produces no slice.
    is_open = np.array([scope in point.open_scopes for point in schema.points])
    enters, exits = enters & (is_open | ~exits), exits & is_open
    (edges,) = np.nonzero((enters | exits)[readings.point])
    starts, ends = edges[:-1], edges[1:]
    is_paired = (
        enters[readings.point[starts]] & exits[readings.point[ends]] & (readings.row[starts] == readings.row[ends])
    )
    return starts[is_paired], ends[is_paired]


def _decode_spans(shape: BufferShape, rows: torch.Tensor, origin: int) -> NDArray[Any]:
    """Return the spans of the sampled blocks, or the `MAX_SPANS` of them at an even stride."""
    block_count = len(rows) // shape.warps
    stride = -(-block_count // MAX_SPANS)
    words = rows.view(block_count, shape.warps, -1)[::stride, :, [START_TIME_WORD, END_TIME_WORD]].cpu()
    is_timed, (starts, ends) = words[..., 1] != 0, subtract_readings(words, origin).unbind(-1)
    first_starts = torch.where(is_timed, starts, 1 << TAG_SHIFT).amin(1)
    spans = np.zeros(len(words), SPAN_DTYPE)
    spans["sm"] = (_get_tag(words[..., 0]) * is_timed).amax(1).numpy()
    spans["program"] = np.arange(0, block_count, stride) // shape.blocks * shape.every_program
    spans["start"] = origin + first_starts.numpy()
    spans["duration"] = (torch.where(is_timed, ends, -1 << TAG_SHIFT).amax(1) - first_starts).numpy()
    return spans[is_timed.any(1).numpy()]


def decode_timeline(
    schema: TraceSchema, shape: BufferShape, rows: torch.Tensor, max_slices: int, nominal_cycles_per_ns: float
) -> Timeline:
    """Return the slices of `rows`, in order of multiprocessor id, up to about `max_slices`.

    `nominal_cycles_per_ns` is used if the launch is too short to fit the clock rate.
    """
    (timed_indices,) = (rows[:, END_TIME_WORD] != 0).nonzero(as_tuple=True)
    if not len(timed_indices):
        return Timeline(np.zeros(0, SLICE_DTYPE), np.zeros(0, SPAN_DTYPE), (0, 0))
    origin = int(rows[timed_indices[0], START_TIME_WORD]) % (1 << TAG_SHIFT)
    sm, start_times = (
        _get_tag(rows[timed_indices, START_TIME_WORD]),
        subtract_readings(rows[timed_indices, START_TIME_WORD], origin),
    )
    order = (sm << TAG_SHIFT | start_times - start_times.min()).argsort()
    record_counts = rows[timed_indices, RECORD_COUNT_WORD]
    order = order[: max(int(((record_counts[order] + len(schema.scopes)).cumsum(0) <= max_slices).sum()), 1)]
    selected_rows, sm, start_times, record_counts, row_indices = (
        tensor.cpu()
        for tensor in (
            rows[timed_indices[order]],
            sm[order],
            start_times[order],
            record_counts[order],
            timed_indices[order],
        )
    )

    # Each multiprocessor has its own cycle counter. A row's first and last readings relate it to the device-wide timer.
    entry_words = [point.word for point in schema.points if not point.open_scopes and not point.is_repeated]
    entry_readings = selected_rows[:, entry_words].sum(1)
    _, first_row_of_sm, sm_of_row = np.unique(sm.numpy(), return_index=True, return_inverse=True)
    readings = _collect_readings(schema, selected_rows, record_counts, entry_readings[first_row_of_sm[sm_of_row]])
    row_bounds = np.searchsorted(readings.row, np.arange(len(selected_rows) + 1))
    cycles = np.stack([readings.cycles[row_bounds[:-1]], readings.cycles[row_bounds[1:] - 1]]).astype(float)
    times = np.stack([start_times.numpy(), subtract_readings(selected_rows[:, END_TIME_WORD], origin).numpy()]).astype(
        float
    )

    def subtract_sm_means(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        means = (np.bincount(sm_of_row, values.mean(0)) / np.bincount(sm_of_row))[sm_of_row]
        return values - means, means

    (cycles, mean_cycles), (times, mean_time) = subtract_sm_means(cycles), subtract_sm_means(times)
    cycles_per_ns = (
        (cycles * cycles).sum() / (cycles * times).sum() if np.ptp(times) > _MIN_RATE_FIT_NS else nominal_cycles_per_ns
    )
    timestamps = origin + np.rint(
        mean_time[readings.row] + (readings.cycles - mean_cycles[readings.row]) / cycles_per_ns
    ).astype(int)
    programs, warps = shape.get_row_owners(row_indices)
    parts = []
    for scope in range(len(schema.scopes)):
        starts, ends = _pair_scope_edges(schema, readings, scope)
        part, row = np.zeros(len(starts), SLICE_DTYPE), readings.row[starts]
        part["scope"], part["sm"], part["program"], part["warp"] = (
            scope,
            sm.numpy()[row],
            programs.numpy()[row],
            warps.numpy()[row],
        )
        part["start"], part["duration"] = timestamps[starts], timestamps[ends] - timestamps[starts]
        parts.append(part)
    return Timeline(np.concatenate(parts), _decode_spans(shape, rows, origin), (len(selected_rows), len(timed_indices)))
