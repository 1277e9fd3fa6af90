"""Decides whether a variant is faster than its plain kernel, by timing launches that the program makes anyway.

Both give identical results, so either can run any launch. Nothing is launched twice, and no tensor is copied.
"""

import collections
import contextlib
import statistics
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from tritonkit.compiler.runtime.cuda_driver import relax_capture_mode
from tritonkit.compiler.runtime.device import get_virtual_driver

_DELAY_CYCLES = 150_000
_MAX_UNPAIRED, _MAX_PENDING_PAIRS, _MAX_PAIRS = 8, 8, 24
_MIN_SPEEDUP, _CLEAR_SPEEDUP = 1.01, 1.25
_ACCEPTING_SCORE, _REJECTING_SCORE = 10, -6


class Timing(NamedTuple):
    """The events around one launch, which may not have completed."""

    start: Any
    end: Any

    def is_complete(self) -> bool:
        return bool(self.end.query())

    def get_duration(self) -> float:
        return max(float(self.start.elapsed_time(self.end)), 1e-6)


def allow_during_capture() -> contextlib.AbstractContextManager[None]:
    """Return a context in which this thread's calls of the CUDA driver do not invalidate a graph capture."""
    return relax_capture_mode() if torch.version.cuda and not get_virtual_driver() else contextlib.nullcontext()


def time_launch(launch: Callable[[], None]) -> Timing:
    """Call `launch`, which must use the current stream, between two events. The host does not wait."""
    timing = Timing(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
    torch.cuda._sleep(_DELAY_CYCLES)  # An idle GPU would otherwise measure how fast the host enqueues the launch.
    timing.start.record()
    launch()
    timing.end.record()
    return timing


class _Sample(NamedTuple):
    timing: Timing
    program_count: int
    is_variant: bool


class _Pair(NamedTuple):
    plain: _Sample
    variant: _Sample
    has_equal_keys: bool


class SpeedComparison:
    """A sequential sign test on pairs of launches, of which one ran the plain kernel and the other the variant.

    A pair has equal keys if they repeat soon enough. The order within pairs alternates, because the second launch may
    find its data in the cache. `is_faster` is None until the test ends.
    """

    def __init__(self) -> None:
        self.is_faster: bool | None = None
        self._speedups: list[float] = []
        self._score = self._started_count = 0
        self._unpaired: dict[Hashable, _Sample] = {}
        self._pending_pairs = collections.deque[_Pair]()

    @property
    def speedup(self) -> float:
        return statistics.median(self._speedups)

    def run_launch(
        self, key: Hashable, program_count: int, run_plain: Callable[[], None], run_variant: Callable[[], None]
    ) -> None:
        """Call `run_plain` or `run_variant`, and time it unless the GPU is far behind."""
        if len(self._pending_pairs) >= _MAX_PENDING_PAIRS or not program_count:
            run_plain()
            return
        first = self._unpaired.pop(key, None)
        if not (has_equal_keys := first is not None) and len(self._unpaired) >= _MAX_UNPAIRED:
            first = self._unpaired.pop(next(iter(self._unpaired)))
        is_variant = not first.is_variant if first else self._started_count % 2 == 0
        sample = _Sample(time_launch(run_variant if is_variant else run_plain), program_count, is_variant)
        if first:
            self._pending_pairs.append(_Pair(*((first, sample) if is_variant else (sample, first)), has_equal_keys))
        else:
            self._unpaired[key] = sample
            self._started_count += 1

    def collect_results(self) -> None:
        """Score the pairs that have completed, without waiting for the GPU."""
        # Querying an event would otherwise invalidate a graph capture on any thread.
        with allow_during_capture():
            while self.is_faster is None and self._pending_pairs:
                plain, variant, has_equal_keys = self._pending_pairs[0]
                if not (plain.timing.is_complete() and variant.timing.is_complete()):
                    break
                self._pending_pairs.popleft()
                plain_time, variant_time = (
                    each.timing.get_duration() / each.program_count for each in (plain, variant)
                )
                self._add_result(plain_time / variant_time, has_equal_keys)

    def _add_result(self, speedup: float, has_equal_keys: bool) -> None:
        self._speedups.append(speedup)
        weight = (4 if speedup > _CLEAR_SPEEDUP else 2) if has_equal_keys else 1
        self._score += weight if speedup > _MIN_SPEEDUP else -weight
        if not _REJECTING_SCORE < self._score < _ACCEPTING_SCORE or len(self._speedups) >= _MAX_PAIRS:
            self.is_faster = self._score >= _ACCEPTING_SCORE
            self._unpaired.clear()
            self._pending_pairs.clear()
