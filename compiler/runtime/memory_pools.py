"""Allocation of a tool's buffers outside the private memory pool of a CUDA graph tree.

While `mode="reduce-overhead"` warms up a graph, every allocation of the thread goes to that pool. Afterwards the tree
rejects any live allocation that is not an output.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tritonkit.compiler.runtime.patching import SharedContext, hook_function

_BEGIN_POOL_FUNCTION, _END_POOL_FUNCTION = "_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool"


class _ThreadState(threading.local):
    pool: tuple[int, tuple[int, int]] | None = None  # The device index and the pool id.


pool_state = _ThreadState()


def _begin_pool(original: Callable[..., None], device: int, pool_id: tuple[int, int]) -> None:
    original(device, pool_id)
    pool_state.pool = device, pool_id


def _end_pool(original: Callable[..., None], device: int, pool_id: tuple[int, int]) -> None:
    pool_state.pool = None
    original(device, pool_id)


def call_outside_memory_pool(function: Callable[..., object], *args: Any) -> None:
    if not (pool := pool_state.pool):
        function(*args)
        return
    getattr(torch._C, _END_POOL_FUNCTION)(*pool)
    try:
        function(*args)
    finally:
        getattr(torch._C, _BEGIN_POOL_FUNCTION)(*pool)
        torch._C._cuda_releasePool(*pool)  # Resuming allocation took a second reference to the pool.


@SharedContext
@contextlib.contextmanager
def memory_pool_hooks() -> Iterator[None]:
    with (
        hook_function(torch._C, _BEGIN_POOL_FUNCTION, _begin_pool),
        hook_function(torch._C, _END_POOL_FUNCTION, _end_pool),
    ):
        yield
