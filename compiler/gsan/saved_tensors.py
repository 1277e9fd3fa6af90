"""Reports a backward step that reads a saved tensor or a gradient which a launch has overwritten.

A launch does not increment a tensor's version counter, so torch detects neither. A *node* is one step of a backward
pass. It is identified by its sequence number, which counts the nodes that its thread had created before it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from tritonkit.compiler.analysis.memory_accesses import AccessKind
from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.findings.records import Access, Finding, Kind
from tritonkit.compiler.findings.stacks import CallSite, find_call_site
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.launch_writes import LaunchWrite
from tritonkit.compiler.gsan.streams.footprints import LaunchUse, TorchUse, check_conflict
from tritonkit.compiler.runtime.hooks.torch_dispatch import Operation, collect_tensors
from tritonkit.compiler.runtime.reentrancy import disable_dynamo, reentrancy_guard, skip_dynamo_frame
from tritonkit.compiler.runtime.tensor_extents import Extent, get_tensor_extent

# Attributes of a storage.
_USERS = "_tritonkit_autograd_users"  # Maps each node that may have saved it to its `_Use`.
_OVERWRITES = "_tritonkit_overwrites"  # The latest `_SavedOverwrite`s and `_GradientOverwrite`s.
_IS_GRADIENT = "_tritonkit_is_gradient"  # Set once it has been an incoming gradient of a custom function.
AUTOGRAD_ATTRIBUTES = frozenset((_USERS, _OVERWRITES, _IS_GRADIENT))

_MAX_USERS = 128  # Beyond this, a storage forgets its older half. A weight gains users at every step.
_MAX_OVERWRITES = 8
_CHECKPOINT_KEY = -1  # In `_USERS`, a checkpoint that has no node.
_ACCUMULATIONS = ("torch.add", "torch.add_")  # The engine's first operand is the gradient that arrived earlier.

type _Use = tuple[int, CallSite | None, bool]
"""The logical time and the line of a node's forward step, and whether the node is a custom function's."""

_clock = itertools.count()
_get_next_sequence_number = torch._C._autograd._get_sequence_nr
_requires_grad = operator.attrgetter("requires_grad")


class _SavedOverwrite(NamedTuple):
    write: LaunchWrite
    time: int
    step: tuple[int, int] | None  # The backward pass and the node that made the launch, if any.


@dataclass(eq=False)
class _GradientOverwrite:
    """A write to a node's incoming gradient. Only the nodes to which it then passes that storage may read it."""

    write: LaunchWrite
    task_id: int
    node_name: str
    receivers: set[int] = field(default_factory=set)
    finished_nodes: dict[int, bool] = field(default_factory=dict)
    """The writer and the receivers that have returned, and whether a successor had already received the storage."""

    def record_outputs(self, node: Any, outputs: Iterable[Any]) -> None:
        """Make a receiver of each successor of `node` whose gradient, in `outputs`, is in the overwritten storage."""
        successors = [successor for successor, _ in node.next_functions]
        receivers = [
            successor
            for successor, output in zip(successors, outputs, strict=False)
            if successor is not None and any(self in _get_overwrites(storage) for storage in _list_storages([output]))
        ]
        has_repeated_receiver = len(set(map(_get_node_key, receivers))) < len(receivers)
        self.finished_nodes[_get_node_key(node)] = has_repeated_receiver or self._precedes_receiver(node)
        for receiver in receivers:
            if (key := _get_node_key(receiver)) not in self.receivers:
                self.receivers.add(key)
                if receiver.next_functions:
                    self._watch_outputs(receiver)

    def _watch_outputs(self, node: Any) -> None:
        def record_once(outputs: Iterable[Any], _: object) -> None:
            handle.remove()
            if torch._C._current_graph_task_id() == self.task_id:
                self.record_outputs(torch._C._current_autograd_node(), outputs)

        handle = node.register_hook(record_once)

    def _precedes_receiver(self, node: Any) -> bool:
        return any(each is not None and _get_node_key(each) in self.receivers for each, _ in node.next_functions)

    def is_stale_read(self, node: Any, is_earlier_addend: bool) -> bool:
        """Return whether `node` expects the values from before the write.

        After a node returns, the engine adds its outputs to the gradients that arrived earlier, under that node.
        """
        if (key := _get_node_key(node)) in self.finished_nodes:
            return is_earlier_addend and not self.finished_nodes[key]
        return key not in self.receivers and not (is_earlier_addend and self._precedes_receiver(node))


class _ThreadState(threading.local):
    last_sequence_number = -1
    gradients: Sequence[Any] = ()  # Those of the custom function whose backward step is running.
    gradient_writes: list[tuple[torch.UntypedStorage, LaunchWrite]] | None = None
    saved_views: tuple[int, list[tuple[torch.UntypedStorage, Extent]]] | None = None
    """That function's node and its overwritten views. A compiled function frees its saved tensors before it runs."""


_state = _ThreadState()


def _get_node_key(node: Any) -> int:
    """Return the sequence number of `node`. All `AccumulateGrad` nodes share one, so they get a negative key."""
    return -id(node.variable) if isinstance(node, torch._C._functions.AccumulateGrad) else int(node._sequence_nr())


def _get_overwrites(storage: torch.UntypedStorage) -> Sequence[_SavedOverwrite | _GradientOverwrite]:
    return getattr(storage, _OVERWRITES, ())


def _get_use(storage: torch.UntypedStorage, node_key: int) -> _Use:
    return getattr(storage, _USERS, {}).get(node_key, (sys.maxsize, None, False))


def _add_overwrite(storage: torch.UntypedStorage, overwrite: _SavedOverwrite | _GradientOverwrite) -> None:
    setattr(storage, _OVERWRITES, [*_get_overwrites(storage)[1 - _MAX_OVERWRITES :], overwrite])


def _list_storages(values: Sequence[Any]) -> list[torch.UntypedStorage]:
    try:
        with torch._C.DisableTorchFunction():
            return [tensor.untyped_storage() for tensor in collect_tensors(values)]
    except NotImplementedError:  # The wrappers of `torch.func` have no storage.
        return []


@disable_dynamo
def _mark_gradients(gradients: Sequence[Any]) -> None:
    for storage in _list_storages(gradients):
        setattr(storage, _IS_GRADIENT, True)


def _add_user(storages: Iterable[torch.UntypedStorage], sequence_number: int, use: _Use) -> None:
    if sequence_number != _CHECKPOINT_KEY:
        _state.last_sequence_number = sequence_number
    for storage in storages:
        if not (users := getattr(storage, _USERS, None)):
            setattr(storage, _USERS, {sequence_number: use})
            continue
        users[sequence_number] = use
        if len(users) > _MAX_USERS:
            setattr(storage, _USERS, dict(list(users.items())[_MAX_USERS // 2 :]))


def _iterate_running_forward_steps() -> Iterator[int]:
    """Yield the node of each custom function whose `forward` is on the stack."""
    frame: FrameType | None = sys._getframe()
    while frame:
        is_forward = (code := frame.f_code).co_name == "forward" and code.co_argcount
        if is_forward and isinstance(context := frame.f_locals.get(code.co_varnames[0]), BackwardCFunction):
            yield _get_node_key(context)
        frame = frame.f_back


@functools.cache
def _list_saved_attributes(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def _list_overwritten_views(values: Sequence[Any]) -> list[tuple[torch.UntypedStorage, Extent]]:
    """Return the storage and the extent of each tensor in `values` whose storage a launch has overwritten."""
    with reentrancy_guard, torch._C.DisableTorchFunction():
        return [
            (storage, get_tensor_extent(tensor))
            for tensor in collect_tensors(values)
            for storage in _list_storages([tensor])
            if _get_overwrites(storage)
        ]


@disable_dynamo
def _list_saved_views(node: Any) -> list[tuple[torch.UntypedStorage, Extent]]:
    """Return the overwritten views that `node` saved. Raw access runs no unpack hook, which may recompute tensors."""
    if _state.saved_views and _state.saved_views[0] == _get_node_key(node):
        return _state.saved_views[1]
    views = []
    for name in _list_saved_attributes(node.__class__):
        with reentrancy_guard, torch._C.DisableTorchFunction(), contextlib.suppress(RuntimeError):  # It was freed.
            saved = getattr(node, name)
            values = [each.data for each in (saved if isinstance(saved, tuple) else [saved]) if each is not None]
            views += _list_overwritten_views(values)
    return views


def _is_overwritten(write: LaunchWrite, view: Extent) -> bool:
    """Return whether `write` provably changes an element of `view`."""
    (read,) = TorchUse(view, AccessKind.LOAD, Access(None, None, "load"), False).get_footprints()
    footprints = LaunchUse(write.launch_info, write.position, write.sites).get_footprints()
    return any(check_conflict(footprint, read) for footprint in footprints)


def may_read_overwritten(storages: Iterable[torch.UntypedStorage], attributes: Container[str]) -> bool:
    """Return whether a read of `storages`, whose attributes have the union `attributes`, can be reported now."""
    if _OVERWRITES not in attributes or (node := torch._C._current_autograd_node()) is None:
        return False
    return any(
        isinstance(overwrite, _GradientOverwrite) or overwrite.time >= _get_use(storage, _get_node_key(node))[0]
        for storage in storages
        for overwrite in _get_overwrites(storage)
    )


def may_overwrite_saved(tensors: Iterable[torch.Tensor]) -> bool:
    """Return whether a compiled graph's write to `tensors` can be reported later.

    A compiled backward step that reuses saved tensors as buffers cannot run twice, so only other nodes can read them.
    """
    node = torch._C._current_autograd_node()
    metadata = getattr(getattr(node, "_forward_cls", None), "metadata", None)
    finished_keys = {_get_node_key(node)} if getattr(metadata, "bw_donated_idxs", None) else set()
    return any(
        _IS_GRADIENT in attributes or not finished_keys.issuperset(attributes.get(_USERS, ()))
        for attributes in (vars(tensor.untyped_storage()) for tensor in tensors)
    )


class SavedTensorTracker:
    """Receives torch operations and launches, and implements `AutogradListener`."""

    def __init__(self, publish: Callable[[Finding], None]) -> None:
        self._publish = publish

    def on_save(self, node: Any, tensors: Sequence[Any]) -> None:
        _add_user(_list_storages(tensors), _get_node_key(node), (next(_clock), find_call_site(), True))

    def on_checkpoint_save(self, inputs: Sequence[Any]) -> None:
        _add_user(_list_storages(inputs), _CHECKPOINT_KEY, (next(_clock), None, False))

    def wrap_recomputation(self, recompute: Callable[..., None]) -> Callable[..., None]:
        save_time, site = next(_clock), find_call_site()

        @skip_dynamo_frame
        def check_and_recompute(*inputs: Any) -> None:
            self._check_checkpoint_inputs(inputs, save_time, site)
            recompute(*inputs)

        return check_and_recompute

    @disable_dynamo
    def _check_checkpoint_inputs(self, inputs: Sequence[Any], save_time: int, site: CallSite | None) -> None:
        message = "this launch overwrites an input that a checkpoint saved and then recomputes from: write to a copy"
        saves = [Access(site[0], site[1], "checkpoint")] if site else []
        for storage, view in _list_overwritten_views(inputs):
            for overwrite in _get_overwrites(storage):
                is_later = isinstance(overwrite, _SavedOverwrite) and overwrite.time > save_time
                if is_later and not (write := overwrite.write).is_reported and _is_overwritten(write, view):
                    write.is_reported = True
                    self._publish(write.build_warning(Kind.SAVED_TENSOR_OVERWRITE, message, *saves))

    @skip_dynamo_frame
    def run_backward(self, node: Any, gradients: Sequence[Any], backward: Callable[..., Any]) -> Any:
        outer_state = _state.gradients, _state.gradient_writes, _state.saved_views
        _state.saved_views = _get_node_key(node), _list_saved_views(node)
        _state.gradients, _state.gradient_writes = gradients, (writes := list[Any]())
        _mark_gradients(gradients)
        try:
            outputs = backward(node, *gradients)
        finally:
            _state.gradients, _state.gradient_writes, _state.saved_views = outer_state
        for storage, write in writes:
            overwrite = _GradientOverwrite(write, torch._C._current_graph_task_id(), node.name())
            _add_overwrite(storage, overwrite)
            overwrite.record_outputs(node, _align_with_successors(node, outputs))
        return outputs

    def record_operation(self, operation: Operation) -> None:
        """Check the reads of `operation`, and record its tensors as ones that its node may have saved."""
        if torch._C._current_graph_task_id() >= 0:
            self._check_operation(operation)
        sequence_number = _get_next_sequence_number() - 1
        if sequence_number == _state.last_sequence_number or not torch.is_grad_enabled():  # It created no node.
            return
        if any(map(_requires_grad, tensors := operation.read + operation.written)):
            storages = [tensor.untyped_storage() for tensor in tensors]
            _add_user(storages, sequence_number, (next(_clock), operation.site, False))

    def _check_operation(self, operation: Operation) -> None:
        name = operation.schema.name
        is_accumulation = name in _ACCUMULATIONS
        for tensor in operation.read + operation.written if is_accumulation else operation.read:
            if _get_overwrites(storage := tensor.untyped_storage()):
                describe_read = functools.partial(_describe_torch_read, tensor, operation)
                self._check_read(storage, describe_read, is_accumulation and tensor is operation.args[0])

    def record_launch(self, launch: Launch, launch_info: LaunchInfo, storages: dict[int, torch.UntypedStorage]) -> None:
        """Check the reads of `launch`, and record its writes. One of `storages` has one of `AUTOGRAD_ATTRIBUTES`."""
        kernel_info, task_id = launch_info.kernel_info, torch._C._current_graph_task_id()
        for position in kernel_info.read_arguments if task_id >= 0 else ():
            if _OVERWRITES in storages[position].__dict__:
                describe_read = functools.partial(_describe_launch_read, launch_info, position)
                self._check_read(storages[position], describe_read, False)
        for position in kernel_info.writing_sites:
            attributes = (storage := storages[position]).__dict__
            if users := attributes.get(_USERS):
                self._record_saved_write(storage, users, LaunchWrite(launch_info, position, launch.context), task_id)
            is_gradient = _IS_GRADIENT in attributes and storage in _list_storages(_state.gradients)
            if is_gradient and _state.gradient_writes is not None:
                _state.gradient_writes.append((storage, LaunchWrite(launch_info, position, launch.context)))

    def _record_saved_write(
        self, storage: torch.UntypedStorage, users: dict[int, _Use], write: LaunchWrite, task_id: int
    ) -> None:
        node = torch._C._current_autograd_node()
        step = None if node is None else (task_id, _get_node_key(node))
        _add_overwrite(storage, _SavedOverwrite(write, next(_clock), step))
        if not torch._C._is_fwd_grad_enabled() and any(is_custom for _, _, is_custom in users.values()):
            for key in _iterate_running_forward_steps():  # Torch saves a function's tensors only when it returns.
                if key in users:
                    users[key] = next(_clock), *users[key][1:]

    def _check_read(
        self, storage: torch.UntypedStorage, describe_read: Callable[[], tuple[Extent, Access]], is_earlier_addend: bool
    ) -> None:
        if (node := torch._C._current_autograd_node()) is None:
            return
        task_id, key = torch._C._current_graph_task_id(), _get_node_key(node)
        time, site, _ = _get_use(storage, key)
        for overwrite in _get_overwrites(storage):
            if (write := overwrite.write).is_reported:
                continue
            if isinstance(overwrite, _GradientOverwrite):
                if overwrite.task_id != task_id or not overwrite.is_stale_read(node, is_earlier_addend):
                    continue
                reader = "autograd then adds it to another" if is_earlier_addend else f"{node.name()} then reads it"
                message = (
                    f"this launch overwrites the incoming gradient of {overwrite.node_name}, which another branch of "
                    f"the graph shares, and {reader}: write to a new tensor"
                )
                saves: list[Access] = []
            else:
                if overwrite.time < time or overwrite.step == (task_id, key):
                    continue
                if not any(_is_overwritten(write, view) for owner, view in _list_saved_views(node) if owner is storage):
                    continue
                message = f"this launch overwrites a tensor that {node.name()} saved and then reads: write to a copy"
                saves = [Access(site[0], site[1], "save")] if site else []
            view, read = describe_read()
            if _is_overwritten(write, view):
                write.is_reported = True
                self._publish(write.build_warning(Kind.SAVED_TENSOR_OVERWRITE, message, *saves, read))


def _align_with_successors(node: Any, outputs: Any) -> list[Any]:
    """Return one of `outputs` for each successor of the custom function `node`. Only tensor inputs have a successor."""
    outputs, successors = outputs if isinstance(outputs, tuple) else (outputs,), node.next_functions
    gradients = (output for output, is_needed in zip(outputs, node.needs_input_grad, strict=False) if is_needed)
    return [None if successor is None else next(gradients, None) for successor, _ in successors]


def _describe_torch_read(tensor: torch.Tensor, operation: Operation) -> tuple[Extent, Access]:
    return get_tensor_extent(tensor), Access(*operation.site[:2], operation.schema.name)


def _describe_launch_read(launch_info: LaunchInfo, position: int) -> tuple[Extent, Access]:
    site = next(site for site in launch_info.kernel_info.sites if site.is_read and position in site.origins)
    return launch_info.extents[position], launch_info.describe_access(site.access.op, str(site.access.kind))
