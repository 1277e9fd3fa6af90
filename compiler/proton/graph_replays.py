"""Counts the replays of the CUDA graphs that were captured under a profiler."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

from tritonkit.compiler.performance.analyzer import LaunchGroup
from tritonkit.compiler.runtime.hooks.cuda_graphs import CapturedGraph

_EARLIER_PROFILE_REASON = "it was captured in a CUDA graph during an earlier profile: capture it again"

_retained_objects = WeakKeyDictionary[CapturedGraph, set[object]]()


def retain_for_graph(graph: CapturedGraph, owner: object) -> None:
    """Keep `owner` alive as long as `graph`, whose replays use its device code or memory even after the profile."""
    _retained_objects.setdefault(graph, set()).add(owner)


class ReplayCounter:
    def __init__(self, report_skipped: Callable[[str, str], None]) -> None:
        self._report_skipped = report_skipped
        self._launches = defaultdict[CapturedGraph, list[tuple[LaunchGroup, int]]](list)
        self._pending_counts = Counter[CapturedGraph]()

    def add_captured_launch(self, graph: CapturedGraph, group: LaunchGroup | None, program_count: int) -> None:
        self._launches[graph] += [(group, program_count)] if group else []

    @contextlib.contextmanager
    def count_replay(self, graph: CapturedGraph) -> Iterator[None]:
        """Count one replay, at a cost that is independent of the number of kernels in `graph`."""
        if graph in self._launches:
            self._pending_counts[graph] += 1
        else:
            for kernel_name in graph.kernel_tools:
                self._report_skipped(kernel_name, _EARLIER_PROFILE_REASON)
        yield

    def flush_counts(self) -> None:
        """Add the launches of the replays since the last call to their groups."""
        while self._pending_counts:
            graph, replay_count = self._pending_counts.popitem()
            for group, program_count in self._launches[graph]:
                group.add_launches(program_count, replay_count, is_eager=False)
