"""The interface through which `GpuChecker` uses one GPU. The tests also implement it on the CPU executor."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.gsan.gpu.allocations import list_live_allocations
from tritonkit.compiler.gsan.gpu.variant_cache import Instrumenter, ParameterKey, get_compiled_variant
from tritonkit.compiler.ir.types import I64
from tritonkit.compiler.runtime.cuda_driver import create_stream, fill_words, relax_capture_mode
from tritonkit.compiler.runtime.hooks.cuda_graphs import list_shared_pools
from tritonkit.compiler.runtime.hooks.launch import bypass_interception
from tritonkit.compiler.runtime.native_launcher import NativeLauncher, compile_native_launcher
from tritonkit.compiler.runtime.variants import MAX_REGISTERS, Variant, use_stream

_MAX_ADDED_SPILLS = 32  # In words per thread. More cost more than the occupancy that a register limit preserves.


class LoadedKernel(Hashable, Protocol):
    def launch(self, launch: Launch, appended_arguments: Sequence[int]) -> None:
        """Start `launch`, with `appended_arguments` for the parameters that instrumentation appended."""


type LoadedVariant = tuple[LoadedKernel | None, list[ParameterKey]]
"""A variant, or None if the kernel needs no probe, and the keys of its appended parameters."""


class Device(Hashable, Protocol):
    def allocate_words(self, count: int, *, is_zeroed: bool) -> torch.Tensor:
        """Return int64 device memory on the current stream."""

    def fill_words(self, address: int, count: int, value: int, stream: int) -> None:
        """Enqueue a fill of `count` int64 words on `stream`, which puts the 32-bit `value` in both halves of each."""

    def allocate_host_bytes(self, count: int) -> torch.Tensor:
        """Return zeroed host memory that kernels can write."""

    def get_free_bytes(self) -> int: ...

    def list_allocations(self, arguments: Sequence[Any]) -> NDArray[np.int64]:
        """Return sorted rows of start and end addresses. Allocations from `allocate_words` are excluded."""

    def use_stream(self, stream: int) -> contextlib.AbstractContextManager[object]: ...

    def get_current_stream(self) -> int: ...

    def suspend_capture(self) -> contextlib.AbstractContextManager[object]:
        """Return a context whose current stream is not captured, and whose allocations are outside a graph's pool."""

    def list_graph_pool_ranges(self) -> list[range]:
        """Return the addresses that the memory pools of CUDA graphs reserve."""

    def run_unchecked(self, stream: int) -> contextlib.AbstractContextManager[object]:
        """Return a context in which Triton launches run uninstrumented, on `stream`."""

    def load_variant(self, kernel: Kernel, plan_key: str, instrument: Instrumenter) -> LoadedVariant:
        """Compile and load the result of `instrument`, a copy of `kernel`. Equal keys must imply equal results."""

    def run_original(self, launch: Launch) -> None: ...

    def record_event(self, stream: int) -> Callable[[], bool]:
        """Return a function that tests, without waiting, whether the work now on `stream` has completed."""

    def synchronize(self) -> None: ...

    def synchronize_stream(self) -> None:
        """Wait for the current stream."""


@cache_per_kernel
def _get_native_launcher(kernel: Kernel) -> NativeLauncher:
    return compile_native_launcher(kernel.compiled)


class CudaDevice:
    def __init__(self, index: int) -> None:
        self._index = index
        self._own_storages: WeakSet[torch.UntypedStorage] = WeakSet()

    def allocate_words(self, count: int, *, is_zeroed: bool) -> torch.Tensor:
        with torch.inference_mode(False):
            words = (torch.zeros if is_zeroed else torch.empty)(count, dtype=torch.int64, device=f"cuda:{self._index}")
        self._own_storages.add(words.untyped_storage())
        return words

    def fill_words(self, address: int, count: int, value: int, stream: int) -> None:
        fill_words(address, value, 2 * count, self._index, stream)

    def allocate_host_bytes(self, count: int) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.zeros(count, dtype=torch.uint8, device="cpu", pin_memory=True)

    def get_free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    def list_allocations(self, arguments: Sequence[Any]) -> NDArray[np.int64]:
        ranges = list_live_allocations(arguments)
        return ranges[~np.isin(ranges[:, 0], [storage.data_ptr() for storage in self._own_storages])]

    def use_stream(self, stream: int) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if stream == self.get_current_stream() else use_stream(self._index, stream)

    def get_current_stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._index)

    @functools.cached_property
    def _uncaptured_stream(self) -> int:
        return create_stream()

    @contextlib.contextmanager
    def suspend_capture(self) -> Iterator[None]:
        with relax_capture_mode(), self.use_stream(self._uncaptured_stream):
            yield

    def list_graph_pool_ranges(self) -> list[range]:
        """The id of a pool that a graph creates for itself has a nonzero first half."""
        shared_pools = list_shared_pools()
        return [
            range(segment["address"], segment["address"] + segment["total_size"])
            for segment in torch.cuda.memory_snapshot()
            if (pool := tuple(segment["segment_pool_id"]))[0] or pool in shared_pools
        ]

    @contextlib.contextmanager
    def run_unchecked(self, stream: int) -> Iterator[None]:
        with bypass_interception(), self.use_stream(stream):
            yield

    def load_variant(self, kernel: Kernel, plan_key: str, instrument: Instrumenter) -> LoadedVariant:
        compiled, parameter_keys = get_compiled_variant(kernel, plan_key, instrument)
        if not compiled:
            return None, parameter_keys
        variant = Variant.from_compiled(kernel, compiled, parameter_types := [I64] * len(parameter_keys))
        if compiled.n_spills > kernel.compiled.n_spills + _MAX_ADDED_SPILLS:
            compiled, _ = get_compiled_variant(kernel, plan_key, instrument, MAX_REGISTERS)
            variant = Variant.from_compiled(kernel, compiled, parameter_types)
        return variant, parameter_keys

    def run_original(self, launch: Launch) -> None:
        if launch.values is None:
            launch.run_original()
        else:
            _get_native_launcher(launch.kernel)(launch.grid, launch.stream, launch.values)
            launch.has_started = True

    def record_event(self, stream: int) -> Callable[[], bool]:
        with self.use_stream(stream):
            return torch.cuda.current_stream(self._index).record_event().query

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    def synchronize_stream(self) -> None:
        torch.cuda.current_stream(self._index).synchronize()


_get_cuda_device = functools.cache(CudaDevice)


def get_current_device() -> Device:
    """Return the same object for a GPU on every call, because it is part of the cache key of loaded kernels."""
    return _get_cuda_device(torch._C._cuda_getDevice())
