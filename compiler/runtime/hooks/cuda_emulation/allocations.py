"""The memory statistics of the emulated device."""

import collections
import contextlib
import itertools
from typing import Any, Self

_BLOCK_BYTES = 512  # The caching allocator rounds each size up to a multiple of this.
_STATISTIC_NAMES = ("allocated_bytes", "active_bytes", "requested_bytes", "reserved_bytes")
_pool_ids = itertools.count(1)


class EmulatedMemoryPool:
    """A `torch.cuda.MemPool`. Its tensors are allocated like any others."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.id = 0, next(_pool_ids)


class MemoryPoolContext(contextlib.nullcontext[None], contextlib.ContextDecorator):
    """Emulates `torch.cuda.use_mem_pool`."""

    def __init__(self, pool: EmulatedMemoryPool, device: Any = None) -> None:
        super().__init__()

    def _recreate_cm(self) -> Self:
        """Override the base class's method, because Dynamo recognizes this class's by identity."""
        return self


class Allocation:
    """The memory of one storage. It counts as allocated for as long as this object exists."""

    current_bytes = peak_bytes = 0

    def __init__(self, byte_count: int) -> None:
        self._byte_count = byte_count + -byte_count % _BLOCK_BYTES
        Allocation.current_bytes += self._byte_count
        Allocation.peak_bytes = max(Allocation.peak_bytes, Allocation.current_bytes)

    def __del__(self) -> None:
        type(self).current_bytes -= self._byte_count


def get_memory_statistics(device: Any = None) -> dict[str, int]:
    """Emulate `torch.cuda.memory_stats`. Every statistic that is not a total of bytes is 0."""
    byte_counts = {"current": Allocation.current_bytes, "peak": Allocation.peak_bytes}
    return collections.defaultdict(
        int, {f"{name}.all.{kind}": count for name in _STATISTIC_NAMES for kind, count in byte_counts.items()}
    )


def reset_peak_statistics(device: Any = None) -> None:
    Allocation.peak_bytes = Allocation.current_bytes
