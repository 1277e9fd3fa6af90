"""Tests whether the accesses of one program overlap, by viewing a tensor's bytes as rows of equal length."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tritonkit.compiler.consan.global_memory.array_code import EvaluationError
from tritonkit.compiler.executor.values import Array

_MAX_NEIGHBORS = 256  # The most rectangles of one program that may share a row, unless they form bands.
_MAX_PROJECTION_LENGTH = 1 << 18

type _Conflicts = Sequence[tuple[int, int]]


def _select_enabled(values: Any, is_enabled: Array) -> Array:
    is_broadcast = np.shape(values) != is_enabled.shape
    selected: Array = (np.broadcast_to(values, is_enabled.shape) if is_broadcast else values)[is_enabled]
    return selected


def _compute_rows(offsets: Array, pitch: int) -> Array:
    """Return `offsets // pitch`. A shift is several times as fast as a 64-bit division."""
    return offsets // pitch if pitch & pitch - 1 else offsets >> pitch.bit_length() - 1


class Rectangles(NamedTuple):
    """The executions of one access. Each accesses `row_counts` ranges of `widths` bytes, `pitch` bytes apart."""

    group_index: int
    pitch: int  # 0 if there is one row.
    is_injective: bool  # Whether no dimension is broadcast. The blocks of a cluster divide such a box among them.
    is_enabled: Array
    starts: Array  # One element for each true element of `is_enabled`. The next two may be scalars instead.
    row_counts: Any
    widths: Any

    @staticmethod
    def from_box(
        group_index: int, is_enabled: Any, starts: Any, dimensions: Sequence[tuple[Any, Any]], itemsize: int
    ) -> Rectangles:
        """Convert a box with a (byte stride, element count) pair for each dimension."""
        is_enabled, counts = np.atleast_1d(is_enabled), {int(stride): count for stride, count in dimensions if stride}
        if len(counts) < sum(stride != 0 for stride, _ in dimensions) or min(counts, default=0) < 0:
            raise EvaluationError
        is_injective, widths = len(counts) == len(dimensions), counts.pop(itemsize, 1) * itemsize
        if len(counts) > 1:
            raise EvaluationError
        pitch, row_counts = next(iter(counts.items()), (0, 1))
        sizes = (_select_enabled(size, is_enabled) if np.ndim(size) else size for size in (row_counts, widths))
        return Rectangles(group_index, pitch, is_injective, is_enabled, _select_enabled(starts, is_enabled), *sizes)


def _compute_row_ranges(access: Rectangles, pitch: int) -> tuple[Array, Array]:
    return _compute_rows(access.starts, pitch), _compute_rows(
        access.starts + access.widths - 1, pitch
    ) + access.row_counts


def _compute_column_ranges(access: Rectangles, pitch: int) -> tuple[Array, Array]:
    """Return the first column of each rectangle and its end, which is above `pitch` if it continues in the next row."""
    lefts = access.starts - _compute_rows(access.starts, pitch) * pitch
    return lefts, lefts + access.widths


def _are_projections_disjoint(
    accesses: Sequence[Rectangles],
    conflicts: _Conflicts,
    project: Callable[[Rectangles], tuple[Array, Array]],
    length: int,
) -> bool:
    """Return whether conflicting groups use different indices along one axis, in the whole launch."""
    if length > _MAX_PROJECTION_LENGTH:
        return False
    ends_by_group = defaultdict[int, Array](lambda: np.zeros(length, np.int64))
    for access in accesses:
        starts, ends = project(access)
        if starts.min() < 0 or ends.max() > length:
            return False
        np.maximum.at(ends_by_group[access.group_index], starts, ends)
    is_used = {group: np.maximum.accumulate(ends) > np.arange(length) for group, ends in ends_by_group.items()}
    return not any((is_used[first] & is_used[second]).any() for first, second in conflicts)


def _compute_positions(accesses: Sequence[Rectangles], pitch: int) -> Array:
    """Return the start of every rectangle, shifted by whole rows so that no two programs share a row."""
    low, high = min(int(each.starts.min()) for each in accesses), max(int(each.starts.max()) for each in accesses)
    row_count = (high - low) // pitch + max(int(np.max(each.row_counts)) for each in accesses) + 1
    program_count = max(each.is_enabled.shape[-1] for each in accesses)
    if max(-low, high) + program_count * row_count * pitch >= 1 << 62:
        raise EvaluationError
    offsets = np.arange(program_count) * (row_count * pitch)
    return np.concatenate([_select_enabled(offsets, each.is_enabled) + each.starts for each in accesses])


def _form_disjoint_bands(accesses: Sequence[Rectangles], positions: Array, pitch: int) -> bool:
    """Return whether the rectangles lie side by side in bands of rows, even if each had the largest size."""
    height, width = (
        max(int(np.max(size)) for size in sizes) for sizes in zip(*(each[-2:] for each in accesses), strict=True)
    )
    positions = np.sort(positions)
    row_distances = np.diff(_compute_rows(positions, pitch))
    return bool(((row_distances >= height) | (row_distances == 0) & (np.diff(positions) >= width)).all())


def _compare_neighbors(accesses: Sequence[Rectangles], conflicts: _Conflicts, positions: Array, pitch: int) -> bool:
    """Return whether two conflicting rectangles may overlap, by comparing all that share a row."""
    order = np.argsort(positions)
    tops, lefts = np.divmod(positions[order], pitch)
    row_counts, widths = (
        np.concatenate([np.broadcast_to(each[index], each.starts.shape) for each in accesses])[order]
        for index in (-2, -1)
    )
    bottoms, rights = tops + row_counts, lefts + widths
    groups = np.repeat([access.group_index for access in accesses], [len(access.starts) for access in accesses])[order]
    is_conflicting = np.zeros((groups.max() + 1,) * 2, bool)
    is_conflicting[tuple(np.transpose(conflicts))] = True
    for distance in range(1, _MAX_NEIGHBORS):
        shares_row = tops[distance:] < bottoms[:-distance]
        if not shares_row.any():
            return False
        (firsts,) = np.nonzero(
            shares_row & (lefts[distance:] < rights[:-distance]) & (lefts[:-distance] < rights[distance:])
        )
        if is_conflicting[groups[firsts], groups[firsts + distance]].any():
            return True
    return True


def may_overlap(accesses: Sequence[Rectangles], conflicts: _Conflicts) -> bool:
    """Return False only if, in each program, no two rectangles overlap whose groups are a pair of `conflicts`."""
    accesses = [access for access in accesses if access.starts.size]
    groups = {access.group_index for access in accesses}
    if not (conflicts := [pair for pair in conflicts if groups.issuperset(pair)]):
        return False
    pitch, *other_pitches = {access.pitch for access in accesses} - {0} or [0]
    self_conflicting = [access for access in accesses if (access.group_index,) * 2 in conflicts]
    if other_pitches or not all(access.is_injective for access in self_conflicting):
        return True
    if not pitch:  # Each byte is a row.
        accesses, pitch = [access._replace(row_counts=access.widths, widths=1) for access in accesses], 1
    if not self_conflicting:  # Partitions usually divide each tile in the same way, by rows or by columns.
        row_count = max(int(access.starts.max()) // pitch + int(np.max(access.row_counts)) for access in accesses) + 1
        for project, length in ((_compute_row_ranges, row_count), (_compute_column_ranges, pitch)):
            if _are_projections_disjoint(accesses, conflicts, functools.partial(project, pitch=pitch), length):
                return False
    if any(_compute_column_ranges(access, pitch)[1].max() > pitch for access in accesses):
        return True
    positions = _compute_positions(accesses, pitch)
    if _form_disjoint_bands(accesses, positions, pitch):
        return False
    return _compare_neighbors(accesses, conflicts, positions, pitch)
