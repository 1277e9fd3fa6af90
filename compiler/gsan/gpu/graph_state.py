"""The buffers of the instrumented launches in a CUDA graph. They live as long as the graph, which may outlive a check.

A launch's parameters are fixed at capture, its epoch among them. The graph therefore also contains the fills that clear
its shadows, so that every replay starts from the same state without any host code.
"""

from __future__ import annotations

from collections.abc import Hashable
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from tritonkit.compiler.gsan.gpu.device import Device, LoadedKernel
from tritonkit.compiler.gsan.gpu.graph_allocations import GraphAllocations
from tritonkit.compiler.gsan.gpu.graph_arguments import GraphArguments
from tritonkit.compiler.gsan.gpu.launch_queue import LaunchQueue
from tritonkit.compiler.gsan.gpu.pool import ShadowPool
from tritonkit.compiler.gsan.gpu.report_buffer import MAX_PENDING_LAUNCHES
from tritonkit.compiler.runtime.hooks.cuda_graphs import CapturedGraph


class _GraphShadowPool(ShadowPool):
    """A pool outside the graph's own. It frees nothing, because captured launches keep their addresses."""

    def __init__(self, device: Device, stream: int) -> None:
        super().__init__(device, stream)
        self._allocations: list[torch.Tensor] = []

    def _allocate_uninitialized(self, word_count: int) -> torch.Tensor:
        with self.device.suspend_capture():
            return self.device.allocate_words(word_count, is_zeroed=False)

    def begin_epoch(self, word_count: int) -> tuple[int, int]:
        if self._words is not None and word_count > self._capacity:
            self._allocations.append(self._words)
        return super().begin_epoch(word_count)

    def release_if_oversized(self) -> None:
        """Do nothing."""


_shared_pools: WeakValueDictionary[Hashable, _GraphShadowPool] = WeakValueDictionary()


class GraphState:
    """The part of a graph that runs on one device."""

    def __init__(self, device: Device, memory_pool: Hashable) -> None:
        self._device, self._memory_pool = device, memory_pool or object()
        self._pools: dict[int, ShadowPool] = {}
        self.queues: list[LaunchQueue] = []
        self.variants: set[LoadedKernel | None] = set()  # Triton unloads a kernel that is garbage collected.
        self.arguments, self.may_time_out = GraphArguments(), False
        self.allocations: GraphAllocations | None = None  # Only if a launch uses raw addresses.

    def get_queue(self) -> LaunchQueue:
        """Return a queue that has room for another launch."""
        if not self.queues or len(self.queues[-1].launches) == MAX_PENDING_LAUNCHES:
            with self._device.suspend_capture():
                self.queues.append(LaunchQueue(self._device, is_captured=True))
        return self.queues[-1]

    def get_pool(self, stream: int) -> ShadowPool:
        """Return the shadow pool of `stream`. Graphs that share a memory pool never overlap, so they share this too."""
        if stream not in self._pools:
            key = self._device, self._memory_pool, stream
            self._pools[stream] = _shared_pools.setdefault(key, _GraphShadowPool(self._device, stream))
            self._pools[stream].restart_epochs()
        return self._pools[stream]


graph_states: WeakKeyDictionary[CapturedGraph, dict[Device, GraphState]] = WeakKeyDictionary()


def get_graph_state(graph: CapturedGraph, device: Device) -> GraphState:
    return graph_states.setdefault(graph, {}).setdefault(device, GraphState(device, graph.pool))
