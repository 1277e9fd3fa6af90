"""Emulated CUDA streams and events. Work runs in program order, and they tell the stream clocks what it waits for."""

from __future__ import annotations

import bisect
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch

from tritonkit.compiler.runtime.hooks.streams import get_stream_clocks
from tritonkit.compiler.runtime.patching import HandlerStack
from tritonkit.compiler.runtime.reentrancy import disable_dynamo, reentrancy_guard
from tritonkit.compiler.runtime.virtual_driver import HostEvent

DEFAULT_STREAM_KEY = "executor"


class Capture(Protocol):
    """A graph that is being captured. It receives the work of its streams, which therefore does not run."""

    def has_stream(self, stream: EmulatedStream) -> bool: ...

    def has_event(self, event: EmulatedEvent) -> bool: ...

    def add_step(self, step: Callable[[], None]) -> None: ...

    def add_record(self, event: EmulatedEvent, stream: EmulatedStream) -> None: ...

    def add_wait(self, event: EmulatedEvent, stream: EmulatedStream) -> None: ...


captures = HandlerStack[Capture]()

_handles = itertools.count()
_switching_threads = weakref.WeakSet[threading.Thread]()
_ACCUMULATOR_SEQUENCE_NUMBER = (1 << 64) - 1  # Autograd orders a leaf's accumulation itself.


def _exclude_from_graphs[Class: type](cls: Class) -> Class:
    """Make Dynamo break its graph at each method of `cls`, so that the method runs at every call."""
    for method in filter(inspect.isfunction, vars(cls).values()):
        disable_dynamo(method)._torchdynamo_disable = True
    return cls


@_exclude_from_graphs
class EmulatedEvent(HostEvent):
    device = torch.device("cuda", 0)

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()
        self.cuda_event = next(_handles)

    def record(self, stream: EmulatedStream | None = None) -> None:
        super().record()
        stream = stream or get_current_stream()
        if capture := find_capture(stream):
            capture.add_record(self, stream)
        elif clocks := get_stream_clocks():
            clocks.record_event(self.cuda_event, stream.key)

    def wait(self, stream: EmulatedStream | None = None) -> None:
        stream = stream or get_current_stream()
        if capture := find_capture(stream) or next((each for each in captures if each.has_event(self)), None):
            capture.add_wait(self, stream)
        elif clocks := get_stream_clocks():
            clocks.wait_event(self.cuda_event, stream.key)

    def synchronize(self) -> None:
        if clocks := get_stream_clocks():
            clocks.synchronize_event(self.cuda_event)

    def query(self) -> bool:
        self.synchronize()
        return True


@_exclude_from_graphs
class EmulatedStream:
    device, device_index, priority = torch.device("cuda", 0), 0, 0

    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        self.cuda_stream, self.priority = next(_handles), priority
        self.key: Hashable = self.cuda_stream or DEFAULT_STREAM_KEY

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EmulatedStream) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def stream_id(self) -> int:
        return self.cuda_stream

    native_handle = stream_id

    def is_capturing(self) -> bool:
        return find_capture(self) is not None

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: EmulatedEvent | None = None) -> EmulatedEvent:
        event = event or EmulatedEvent()
        event.record(self)
        return event

    def wait_event(self, event: EmulatedEvent) -> None:
        event.wait(self)

    def wait_stream(self, stream: EmulatedStream) -> None:
        stream.record_event().wait(self)

    def synchronize(self) -> None:
        require_no_capture("synchronize", self)
        wait_for_stream(self)

    def query(self) -> bool:
        self.synchronize()
        return True

    def __enter__(self) -> EmulatedStream:
        _state.outer_streams.append(_state.stream)
        set_current_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        set_current_stream(_state.outer_streams.pop())


class ExternalStream(EmulatedStream):
    def __init__(self, stream_ptr: int, *_: Any, **__: Any) -> None:
        self.cuda_stream, self.key = stream_ptr, stream_ptr or DEFAULT_STREAM_KEY


@_exclude_from_graphs
class StreamContext:
    def __init__(self, stream: EmulatedStream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        (self.stream or get_current_stream()).__enter__()

    def __exit__(self, *_: object) -> None:
        get_current_stream().__exit__()


DEFAULT_STREAM = EmulatedStream()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.stream, self.outer_streams = DEFAULT_STREAM, list[EmulatedStream]()
        self.first_sequence_numbers, self.forward_streams = [0], [DEFAULT_STREAM.key]


_state = _ThreadState()


@disable_dynamo
def get_current_stream(device: Any = None) -> EmulatedStream:
    return _state.stream


@disable_dynamo
def set_current_stream(stream: EmulatedStream) -> None:
    """Make `stream` current, and log the first sequence number of the autograd nodes that will be created on it."""
    _state.stream, sequence_number = stream, torch._C._autograd._get_sequence_nr()
    if _state.first_sequence_numbers[-1] == sequence_number:
        _state.first_sequence_numbers.pop()
        _state.forward_streams.pop()
    _state.first_sequence_numbers.append(sequence_number)
    _state.forward_streams.append(stream.key)
    if stream.cuda_stream:
        _switching_threads.add(threading.current_thread())


def find_capture(stream: EmulatedStream | None = None) -> Capture | None:
    """Return the graph that is capturing `stream`, by default the current one."""
    return next((capture for capture in captures if capture.has_stream(stream or get_current_stream())), None)


def require_no_capture(function_name: str, stream: EmulatedStream | None = None) -> None:
    """Raise as a GPU does if `function_name` makes the host wait for `stream`, whose captured work has not run."""
    if captures.current and not reentrancy_guard.depth and find_capture(stream):
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {function_name}")


def wait_for_stream(stream: EmulatedStream | None = None) -> None:
    """Order the host's later work after that of `stream`, by default the current one."""
    if clocks := get_stream_clocks():
        clocks.synchronize_stream((stream or get_current_stream()).key)


def is_backward_stream_wrong() -> bool:
    """Return whether an autograd node is running whose forward step may have had another stream than the current one.

    Sequence numbers are per thread, so a node's stream is unknown if another thread has changed its stream.
    """
    node: Any = torch._C._current_autograd_node()
    if node is None or node._sequence_nr() == _ACCUMULATOR_SEQUENCE_NUMBER:
        return False
    index = bisect.bisect_right(_state.first_sequence_numbers, node._sequence_nr()) - 1
    has_other_threads = any(thread is not threading.current_thread() for thread in _switching_threads)
    return has_other_threads or _state.forward_streams[index] != _state.stream.key
