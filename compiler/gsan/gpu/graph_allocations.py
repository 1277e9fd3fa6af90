"""The allocations against which a CUDA graph's launches check raw addresses.

A captured launch has a fixed table of a fixed length, so the host rewrites the table before each replay. Afterwards it
zeroes the table, in which every address is then valid: a replay that no check observes must not lose its accesses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

import numpy as np
import torch

from tritonkit.compiler.compat.arguments import get_base_tensor
from tritonkit.compiler.gsan.gpu.device import Device

_MIN_CAPACITY = 4096
_MIN_LIVE_BYTES = 1 << 24  # A shadow is sized at the capture, but a replay may access later allocations.
_GROWTH_LIMIT = 4  # The factor by which the number of allocations may grow after the capture.


def _reference_weakly(argument: Any) -> Callable[[], Any]:
    """Return a function that returns `argument`, or None once the storage of that tensor has been freed."""
    if (tensor := get_base_tensor(argument)) is None:
        address = argument.data_ptr() if hasattr(argument, "data_ptr") else argument
        return lambda: address
    storage_reference, address = ref(tensor.untyped_storage()), tensor.untyped_storage().data_ptr()
    dtype, view = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def restore_tensor() -> torch.Tensor | None:
        if (storage := storage_reference()) is None or storage.data_ptr() != address:
            return None
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view)

    return restore_tensor


class GraphAllocations:
    def __init__(self, device: Device) -> None:
        self._device, self._arguments = device, list[Callable[[], Any]]()
        self._captured_ranges: set[tuple[int, int]] = set()  # Those that were live at any launch's capture.
        self._pool_ranges: list[tuple[int, int]] | None = None  # Those among them that a graph's memory pool reserves.
        self._capacity = max(_GROWTH_LIMIT * len(device.list_allocations(())), _MIN_CAPACITY)
        self._table = device.allocate_words(2 * self._capacity, is_zeroed=True)
        device.synchronize_stream()
        self.parameter_values = {("allocations", 0): self._table.data_ptr(), ("allocation_count", 0): self._capacity}
        self.live_bytes = 0  # At the last captured launch.
        self.kernel_names: set[str] = set()

    def record_launch(self, kernel_name: str, arguments: Sequence[Any]) -> None:
        ranges = self._device.list_allocations(())
        self.kernel_names.add(kernel_name)
        self._arguments += map(_reference_weakly, arguments)
        self._captured_ranges.update(map(tuple, ranges.tolist()))
        self.live_bytes = max(int((ranges[:, 1] - ranges[:, 0]).sum()), _MIN_LIVE_BYTES)

    def upload_table(self) -> bool:
        """Enqueue the update of the table on the current stream. Return False if it is too short, and stays zero."""
        if self._pool_ranges is None:
            pools = self._device.list_graph_pool_ranges()
            self._pool_ranges = [each for each in self._captured_ranges if any(each[0] in pool for pool in pools)]
            self._captured_ranges.clear()
        live_ranges = self._device.list_allocations([get_argument() for get_argument in self._arguments])
        ranges = np.unique(np.concatenate([live_ranges, np.array(self._pool_ranges, np.int64).reshape(-1, 2)]), axis=0)
        if len(ranges) > self._capacity:
            return False
        ranges[:, 1] = np.maximum.accumulate(ranges[:, 1])  # A pool reuses memory, so its ranges overlap.
        self._table.copy_(torch.from_numpy(np.pad(ranges, [(0, self._capacity - len(ranges)), (0, 0)], "edge").ravel()))
        return True

    def clear_table(self) -> None:
        self._device.fill_words(self._table.data_ptr(), len(self._table), 0, self._device.get_current_stream())
