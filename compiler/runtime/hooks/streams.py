"""Hooks that report synchronization among CUDA streams, events and the host to a tool's `StreamClocks`."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.cuda import _gpu_trace

from tritonkit.compiler.happens_before.streams import StreamClocks
from tritonkit.compiler.happens_before.vector_clock import Timestamp
from tritonkit.compiler.runtime.patching import HandlerStack, hook_function
from tritonkit.compiler.runtime.reentrancy import disable_dynamo, reentrancy_guard
from tritonkit.compiler.runtime.virtual_tables import copy_virtual_table, list_virtual_methods, load_torch_library

_GPU_TRACE_SYMBOL = "_ZN3c104impl8GPUTrace13gpuTraceStateE"
_MUTED_TRACE_METHODS = {
    "trace_gpu_memory_allocation": _gpu_trace.MemoryAllocationCallbacks,
    "trace_gpu_memory_deallocation": _gpu_trace.MemoryDeallocationCallbacks,
    "trace_gpu_event_deletion": _gpu_trace.EventDeletionCallbacks,
}

active_stream_clocks = HandlerStack[StreamClocks]()


class _ThreadState(threading.local):
    recorded_stamps: list[Timestamp] | None = None


_state = _ThreadState()


def get_stream_key(device: int | None, stream: int) -> Hashable:
    """Return a key for the handle `stream` that is unique across devices. Every device has a stream 0."""
    return stream or ("default", torch._C._cuda_getDevice() if device is None else device)


def get_current_stream_key(device: int) -> Hashable:
    return get_stream_key(device, torch._C._cuda_getCurrentRawStream(device))


def get_stream_clocks() -> StreamClocks | None:
    """Return the clocks of the active check, or None if there is none or the caller is the check itself."""
    return None if reentrancy_guard.depth else active_stream_clocks.current


@disable_dynamo
def _notify_streams(method_name: str, *args: Any) -> None:
    """Call the method `method_name` of the active `StreamClocks`, with any stream handle converted to its key."""
    if streams := get_stream_clocks():
        if method_name in ("record_event", "wait_event", "synchronize_stream"):
            args = (*args[:-1], get_stream_key(None, args[-1]))
        if method_name == "record_event" and _state.recorded_stamps is not None:
            _state.recorded_stamps.append(streams.enqueue_work(args[-1]))
        getattr(streams, method_name)(*args)


@contextlib.contextmanager
def collect_recorded_stamps() -> Iterator[list[Timestamp]]:
    """Yield a list that receives a timestamp of the work preceding each event that this thread records.

    A collective runs on an internal stream, and is observable only through the event that it records there.
    """
    _state.recorded_stamps = stamps = list[Timestamp]()
    try:
        yield stamps
    finally:
        _state.recorded_stamps = None


def _mute_gpu_trace_methods() -> None:
    """Replace each of `_MUTED_TRACE_METHODS` that has no callback with a C function that has no effect.

    The trace calls Python even if there is no callback. If a tensor or an event is freed while an exception propagates,
    as `torch.utils.checkpoint` makes one do, that call discards the exception and causes a `SystemError`.
    """
    interpreter = ctypes.c_size_t.in_dll(load_torch_library("libc10.so"), _GPU_TRACE_SYMBOL).value
    address, no_operation = ctypes.c_size_t.from_address(interpreter).value, ctypes.pythonapi.Py_IsInitialized
    overrides = {name: no_operation for name, registry in _MUTED_TRACE_METHODS.items() if not registry.callback_list}
    methods = list_virtual_methods("c10/core/impl/PyInterpreter.h")
    ctypes.c_size_t.from_address(address).value = copy_virtual_table(address, methods, overrides)


@functools.cache
def _enable_gpu_trace() -> None:
    """Enable torch's GPU trace, which cannot be disabled. It also reports the waits of autograd and collectives."""
    torch._C._activate_gpu_trace()
    _mute_gpu_trace_methods()
    callbacks = {
        "event_record": "record_event",
        "event_wait": "wait_event",
        "event_creation": "destroy_event",  # A new event may have the handle of a deleted one.
        "event_synchronization": "synchronize_event",
        "stream_synchronization": "synchronize_stream",
        "device_synchronization": "synchronize_all",
    }
    for callback, method_name in callbacks.items():
        getattr(_gpu_trace, f"register_callback_for_{callback}")(functools.partial(_notify_streams, method_name))


def _call_and_notify(
    method_name: str, handle_attribute: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `original`, a synchronizing function that the GPU trace omits, and then notify the stream clocks.

    A query that returns False implies no synchronization.
    """
    if (result := original(*args, **kwargs)) is not False:
        _notify_streams(method_name, *([getattr(args[0], handle_attribute)] if handle_attribute else []))
    return result


@contextlib.contextmanager
def track_streams(streams: StreamClocks, *, on_gpu: bool) -> Iterator[None]:
    """Update `streams` at each synchronization inside the block."""
    untraced_functions: list[tuple[Any, str, str, str]] = [(torch.cuda, "synchronize", "synchronize_all", "")]
    if on_gpu:
        _enable_gpu_trace()
        untraced_functions = [
            (torch.cuda.Event, "query", "synchronize_event", "cuda_event"),
            (torch.cuda.Stream, "query", "synchronize_stream", "cuda_stream"),
            (torch._C, "_cuda_emptyCache", "synchronize_all", ""),
        ]
    with contextlib.ExitStack() as stack:
        for owner, name, method_name, handle_attribute in untraced_functions:
            stack.enter_context(
                hook_function(owner, name, functools.partial(_call_and_notify, method_name, handle_attribute))
            )
        stack.enter_context(active_stream_clocks.register(streams))
        yield
