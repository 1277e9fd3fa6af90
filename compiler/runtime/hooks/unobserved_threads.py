"""Detects work on threads that predate the hooks. A dispatch mode can be installed only by its own thread."""

import gc
import threading
import time

import torch

from tritonkit.compiler.runtime.hooks.torch_dispatch import observed_threads

_IGNORED_MODULES = (
    "concurrent.futures.",
    "IPython.",
    "ipykernel.",
    "multiprocessing.queues",
    "torch._inductor.",
    "tqdm.",
)
"""Threads of these modules run torch operations never, or only in tasks that are observed."""


def _is_ignored(thread: threading.Thread) -> bool:
    module = getattr(getattr(thread, "_target", None) or type(thread), "__module__", None) or ""
    return module.startswith(_IGNORED_MODULES) or isinstance(thread, threading._DummyThread)


def _get_cpu_time(thread: threading.Thread) -> int | None:
    """Return the nanoseconds that `thread` has run, or None if it has ended.

    The clock id is Linux's encoding of a thread's CPU clock. `pthread_getcpuclockid` can crash on an ended thread.
    """
    try:
        return time.clock_gettime_ns(~(thread.native_id or 0) << 3 | 6)
    except OSError:
        return None


def has_side_stream() -> bool:
    """Return whether the process holds a CUDA stream other than the default one. This visits every object."""
    return any(issubclass(type(each), torch.cuda.Stream) and each.cuda_stream for each in gc.get_objects())


class UnobservedThreads:
    """The other threads that existed, with no dispatch mode, when this object was created."""

    def __init__(self) -> None:
        threads = set(threading.enumerate()) - observed_threads - {threading.current_thread()}
        self._start_times = {thread: _get_cpu_time(thread) for thread in threads if not _is_ignored(thread)}

    def list_active_names(self) -> list[str]:
        """Return the names of the threads that have run since then."""
        return [thread.name for thread, start_time in self._start_times.items() if _get_cpu_time(thread) != start_time]
