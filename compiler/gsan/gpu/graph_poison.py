"""Poisons the tensors that are allocated while a CUDA graph is captured.

A *temporary* is freed before the capture ends, so every replay may poison it again. Any other tensor may hold the
script's data between replays, and is poisoned once, when the capture ends. Which of the two a tensor is becomes known
only then, so each allocation captures a fill that a device flag enables.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.gsan.gpu.device import Device
from tritonkit.compiler.gsan.gpu.poison_search import PoisonSearcher, compile_address_kernel
from tritonkit.compiler.gsan.poison import PATTERN
from tritonkit.compiler.runtime.hooks.cuda_graphs import CapturedGraph, open_captures

_FLAGS_PER_CHUNK = 1024
_BLOCK_WORDS, _MAX_PROGRAMS = 2048, 1024


@triton.jit  # type: ignore[untyped-decorator]
def fill_if_enabled(flag, start, word_count, PATTERN: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    if tl.load(flag.to(tl.pointer_type(tl.int64))) != 0:
        for offset in range(tl.program_id(0).to(tl.int64) * BLOCK, word_count, tl.num_programs(0) * BLOCK):
            indices = offset + tl.arange(0, BLOCK)
            tl.store(start.to(tl.pointer_type(tl.uint32)) + indices, PATTERN, indices < word_count)


@functools.cache
def _compile_fill(_: Device) -> Kernel:
    return compile_address_kernel(fill_if_enabled, {"PATTERN": PATTERN, "BLOCK": _BLOCK_WORDS})


@dataclass(slots=True)
class CapturedFill:
    storage: weakref.ref[torch.UntypedStorage]
    flag_address: int
    is_needed: bool = False  # Whether the graph searches the storage, or copies it. If not, the fill stays disabled.


class GraphPoison:
    """The fills and the searches of one graph on one device. It must live as long as the graph."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._fills: list[CapturedFill] = []
        self._flag_chunks: list[torch.Tensor] = []
        self.searcher: PoisonSearcher | None = None

    def get_searcher(self) -> PoisonSearcher:
        if not self.searcher:
            with self._device.suspend_capture():
                self.searcher = PoisonSearcher(self._device, is_captured=True)
        return self.searcher

    def _enqueue_fill(self, storage: torch.UntypedStorage, flag_address: int) -> None:
        word_count = storage.nbytes() // 4
        grid = min(word_count // _BLOCK_WORDS + 1, _MAX_PROGRAMS), 1, 1
        args, stream = (flag_address, storage.data_ptr(), word_count, None, None), self._device.get_current_stream()
        self._device.run_original(Launch(_compile_fill(self._device), grid, stream, (None, None, None), args))

    def _allocate_flag(self, index: int) -> int:
        """Return the address of flag `index`, which is at most one past the last. Flag 0 is for immediate fills."""
        if index // _FLAGS_PER_CHUNK == len(self._flag_chunks):
            with self._device.suspend_capture():
                self._flag_chunks.append(self._device.allocate_words(_FLAGS_PER_CHUNK, is_zeroed=True))
                self._device.synchronize_stream()
        return self._flag_chunks[index // _FLAGS_PER_CHUNK].data_ptr() + 8 * (index % _FLAGS_PER_CHUNK)

    def capture_fill(self, storage: torch.UntypedStorage) -> CapturedFill:
        self._fills.append(fill := CapturedFill(weakref.ref(storage), self._allocate_flag(len(self._fills) + 1)))
        self._enqueue_fill(storage, fill.flag_address)
        return fill

    def finish_capture(self) -> None:
        """Enable the fills of the temporaries, and poison the other tensors."""
        if not self._fills or open_captures:  # Waiting for the device would invalidate another thread's capture.
            return
        self._device.synchronize()  # The replay of a graph that shares the memory pool may still be running.
        stream, enabled_flag = self._device.get_current_stream(), self._allocate_flag(0)
        self._device.fill_words(enabled_flag, 1, 1, stream)
        for fill in self._fills:
            if (storage := fill.storage()) is not None:
                self._enqueue_fill(storage, enabled_flag)
            elif fill.is_needed:
                self._device.fill_words(fill.flag_address, 1, 1, stream)
        self._fills.clear()
        self._device.synchronize_stream()


graph_poisons: weakref.WeakKeyDictionary[CapturedGraph, GraphPoison] = weakref.WeakKeyDictionary()


def get_graph_poison(graph: CapturedGraph, device: Device) -> GraphPoison:
    if graph not in graph_poisons:
        graph_poisons[graph] = GraphPoison(device)
        graph.end_callbacks.append(graph_poisons[graph].finish_capture)
    return graph_poisons[graph]
