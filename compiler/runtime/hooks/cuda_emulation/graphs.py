"""Emulated CUDA graphs. A capture only records launches and torch operations, and a replay runs them."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tritonkit.compiler.compat.arguments import get_base_tensor
from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.compat.launch_context import LaunchContext
from tritonkit.compiler.runtime.hooks.cuda_emulation.streams import (
    EmulatedEvent,
    EmulatedStream,
    captures,
    find_capture,
    get_current_stream,
)
from tritonkit.compiler.runtime.hooks.cuda_emulation.tensors import has_cuda_tag
from tritonkit.compiler.runtime.hooks.launch import Handler, dispatch_launch, get_active_handler, intercept_launches
from tritonkit.compiler.runtime.hooks.torch_dispatch import (
    COMPOSITE_KEY,
    call_with_mode,
    collect_tensors,
    emulate_device_operation,
    get_schema,
    is_emulating_device,
    notify_allocation,
)
from tritonkit.compiler.runtime.patching import SharedContext, replace_attribute
from tritonkit.compiler.runtime.reentrancy import reentrancy_guard
from tritonkit.compiler.runtime.tool import report_unchecked

_FREED_REASON = "its replay runs {} on a tensor that was freed after the capture: keep that tensor alive"


def is_capturing() -> bool:
    return captures.current is not None and find_capture() is not None


class _WeakTensor:
    """An argument of captured work. Like a graph on a GPU, it does not keep the memory alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())
        self._dtype, self._view = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    @property
    def is_freed(self) -> bool:
        return self._storage() is None

    def to_tensor(self) -> torch.Tensor:
        """Return the tensor. If it was freed, the result has an empty storage, so that any access is out of bounds."""
        with reentrancy_guard, torch._C.DisableTorchFunction():
            storage = self._storage()
            tensor = torch.empty(0, dtype=self._dtype, device="cpu")
            tensor.set_(torch.UntypedStorage(0) if storage is None else storage, *self._view)
            if storage is None:
                tensor.untyped_storage().resize_(0)
            return tensor


def _capture_argument(argument: Any) -> Callable[[], Any]:
    """Return a function that rebuilds a launch's `argument`, and references its tensors weakly."""
    if isinstance(argument, torch.Tensor):
        return _WeakTensor(argument).to_tensor
    if isinstance(argument, tuple):
        getters = [_capture_argument(element) for element in argument]
        make_tuple = getattr(argument, "_make", tuple)  # A descriptor may be a named tuple.
        return lambda: make_tuple(get_element() for get_element in getters)
    if get_base_tensor(argument) is None:
        return lambda: argument
    wrapper_type, get_base = type(argument), _capture_argument(argument.base)  # A descriptor or a `TensorWrapper`.
    attributes = {name: value for name, value in vars(argument).items() if name not in ("base", "data")}

    def build_wrapper() -> Any:
        wrapper = object.__new__(wrapper_type)
        vars(wrapper).update(attributes, base=get_base())
        return wrapper

    return build_wrapper


def _replay_launch(launch: Launch, get_args: Callable[[], Any]) -> None:
    dispatch_launch(dataclasses.replace(launch, args=get_args(), context=copy.copy(launch.context)))


def _capture_launch(run_launch: Handler, launch: Launch) -> None:
    """Add `launch` to the graph that is capturing its stream, or else pass it to `run_launch`."""
    if not (capture := find_capture()):
        run_launch(launch)
        return
    get_args = _capture_argument(tuple(launch.args))
    launch.context = LaunchContext(launch.kernel.compiled, launch.grid, 0, [], launch.args, sys._getframe(1))
    launch.context.detach()
    capture.add_step(functools.partial(_replay_launch, dataclasses.replace(launch, args=()), get_args))


@SharedContext
@contextlib.contextmanager
def _capture_hooks() -> Iterator[None]:
    with (
        intercept_launches(functools.partial(_capture_launch, get_active_handler())),
        replace_attribute(torch._C, "_cuda_isCurrentStreamCapturing", is_capturing),
    ):
        yield


def _replay_allocation(weak_tensor: _WeakTensor, temporary_addresses: set[int]) -> None:
    """Allocate a temporary again. Any other tensor keeps its contents between replays."""
    if (tensor := weak_tensor.to_tensor()).untyped_storage().data_ptr() in temporary_addresses:
        notify_allocation(tensor)


def _capture_operand(is_copy: bool, pool_storages: set[torch.UntypedStorage], tensor: torch.Tensor) -> Any:
    """Return what a graph keeps of an operand. A GPU captures a host scalar by value, except in a copy."""
    if has_cuda_tag(tensor):
        return _WeakTensor(tensor)
    may_lack_tag = torch._C._current_graph_task_id() >= 0 or tensor.untyped_storage() in pool_storages
    if tensor.ndim or is_copy or may_lack_tag:
        return tensor
    with reentrancy_guard:
        return tensor.clone()


def _replay_operation(function: Any, values: Any) -> None:
    """Call `function`, and copy its results into the tensors that the capture returned."""
    if any(isinstance(value, _WeakTensor) and value.is_freed for value in tree_leaves(values)):
        report_unchecked("a CUDA graph", _FREED_REASON.format(get_schema(function).name))
        return
    args, kwargs, outputs = tree_map_only(_WeakTensor, _WeakTensor.to_tensor, values)
    for output, result in zip(tree_leaves(outputs), tree_leaves(function(*args, **kwargs)), strict=True):
        if isinstance(output, torch.Tensor) and output.data_ptr() != result.data_ptr():
            output.copy_(result)


def _infer_outputs(function: Any, args: Any, kwargs: Any) -> Any:
    """Return what `function` would, without running it: mutated arguments, and new uninitialized tensors."""
    originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def to_meta(tensor: torch.Tensor) -> torch.Tensor:
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(meta)] = meta, tensor
        return meta

    def from_meta(meta: torch.Tensor) -> torch.Tensor:
        if id(meta) in originals:
            return originals[id(meta)][1]
        return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="cpu")

    with reentrancy_guard:
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, to_meta, (args, kwargs))
        meta_kwargs |= {"device": torch.device("meta")} if "device" in kwargs else {}
        return tree_map_only(torch.Tensor, from_meta, function(*meta_args, **meta_kwargs))


class _CaptureMode(TorchDispatchMode):
    def __init__(self, graph: EmulatedGraph) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._graph = graph

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, get_schema(function)
        if not (is_emulating_device() and find_capture() is self._graph):
            return function(*args, **kwargs)
        if schema.name and torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), COMPOSITE_KEY):
            return call_with_mode(self, function, args, kwargs)  # Inference mode has not decomposed it.
        if not schema.accesses_data:
            return function(*args, **kwargs)
        # As on a GPU, the graph gets the work that a Python kernel enqueues. Torch's own CUDA overrides do not run.
        if schema.has_python_kernel() if schema.is_opaque else schema.has_python_cpu_kernel():
            return call_with_mode(self, function, args, kwargs)
        outputs = function(*args, **kwargs) if schema.is_uninitialized else _infer_outputs(function, args, kwargs)
        if not schema.written_keys:
            self._graph.pool_storages.update(tensor.untyped_storage() for tensor in collect_tensors(outputs))
        if schema.is_uninitialized:
            self._graph.add_allocation(outputs)
        else:
            capture_operand = functools.partial(_capture_operand, schema.is_copy, self._graph.pool_storages)
            values = tree_map_only(torch.Tensor, capture_operand, (args, kwargs, outputs))
            self._graph.add_step(functools.partial(_replay_operation, function, values))
        return outputs


class EmulatedGraph:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.reset()

    def reset(self) -> None:
        self.pool_storages = set[torch.UntypedStorage]()  # The pool outlives the tensors that a capture allocates.
        self._temporary_addresses: set[int] = set()  # Of the storages whose tensors were freed during the capture.
        self._steps: list[tuple[EmulatedStream | None, Callable[[], None]]] = []  # None is the stream of the replay.
        self._origin_stream = get_current_stream()
        # A replay uses the graph's own streams and events, so it does not order other work on the captured ones.
        self._forked_streams = collections.defaultdict[EmulatedStream, EmulatedStream](EmulatedStream)
        self._events = collections.defaultdict[EmulatedEvent, EmulatedEvent](EmulatedEvent)
        self._stack = contextlib.ExitStack()

    def has_stream(self, stream: EmulatedStream) -> bool:
        """Return whether `stream` began the capture, or has waited for one of its events."""
        return stream == self._origin_stream or stream in self._forked_streams

    def has_event(self, event: EmulatedEvent) -> bool:
        return event in self._events

    def add_step(self, step: Callable[[], None], stream: EmulatedStream | None = None) -> None:
        stream = stream or get_current_stream()
        self._steps.append((None if stream == self._origin_stream else self._forked_streams[stream], step))

    def add_allocation(self, tensor: torch.Tensor) -> None:
        self.add_step(functools.partial(_replay_allocation, _WeakTensor(tensor), self._temporary_addresses))

    def add_record(self, event: EmulatedEvent, stream: EmulatedStream) -> None:
        self.add_step(self._events[event].record, stream)

    def add_wait(self, event: EmulatedEvent, stream: EmulatedStream) -> None:
        if self.has_event(event):
            self.add_step(self._events[event].wait, stream)

    def capture_begin(self, *_: Any, **__: Any) -> None:
        self._origin_stream = get_current_stream()
        for context in captures.register(self), _capture_hooks, _CaptureMode(self):
            self._stack.enter_context(context)

    def capture_end(self) -> None:
        self._stack.close()
        temporaries = (storage for storage in self.pool_storages if torch._C._storage_Use_Count(storage._cdata) == 1)
        self._temporary_addresses.update(storage.data_ptr() for storage in temporaries)

    def replay(self) -> None:
        replay_stream = get_current_stream()
        for forked_stream in self._forked_streams.values():
            forked_stream.wait_stream(replay_stream)
        with (
            torch.inference_mode(),  # A replay may write inference tensors outside that mode.
            torch._C._DisableAutocast(),
            torch._C.DisableTorchFunction(),
            emulate_device_operation(),
        ):
            for stream, step in self._steps:
                with stream or replay_stream:
                    step()
        for forked_stream in self._forked_streams.values():
            replay_stream.wait_stream(forked_stream)

    def pool(self) -> tuple[int, int]:
        return 0, id(self)

    def instantiate(self) -> None:
        """Do nothing: the steps need no preparation."""

    enable_debug_mode = instantiate

    def register_generator_state(self, generator: Any) -> None:
        """Do nothing: a replay draws from the generator that its operation was given."""


@contextlib.contextmanager
def capture_graph(
    cuda_graph: EmulatedGraph, pool: Any = None, stream: EmulatedStream | None = None, *_: Any, **__: Any
) -> Iterator[None]:
    """Emulate `torch.cuda.graph`."""
    torch.cuda.synchronize()
    with stream or EmulatedStream():
        cuda_graph.capture_begin(pool)
        try:
            yield
        finally:
            cuda_graph.capture_end()
