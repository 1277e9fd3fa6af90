"""Tracks the storages that may hold poison, and reports torch operations that read what a launch left unwritten."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.errors import describe_error
from tritonkit.compiler.findings.records import Access, Finding, Kind, UncheckedItem
from tritonkit.compiler.findings.text import format_count
from tritonkit.compiler.gsan import poison
from tritonkit.compiler.gsan.elision.coverage import writes_whole_storage
from tritonkit.compiler.gsan.gpu.device import Device
from tritonkit.compiler.gsan.gpu.graph_poison import CapturedFill, get_graph_poison, graph_poisons
from tritonkit.compiler.gsan.gpu.poison_search import PoisonSearcher, get_poison_searcher
from tritonkit.compiler.gsan.kernel_info import KernelInfo
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.launch_writes import LaunchWrite
from tritonkit.compiler.runtime.hooks.cuda_graphs import CapturedGraph, get_capturing_graph, open_captures
from tritonkit.compiler.runtime.hooks.torch_dispatch import Operation
from tritonkit.compiler.runtime.memory_pools import call_outside_memory_pool
from tritonkit.compiler.runtime.reentrancy import reentrancy_guard
from tritonkit.compiler.runtime.tensor_extents import Extent, get_tensor_extent

POISON_STATE = "_tritonkit_poison_state"
"""The attribute of a storage that holds its `_PoisonState`. A storage without one holds no poison."""


def _name_operators(names: str) -> frozenset[str]:
    return frozenset(f"torch.{name}" for name in names.split())


_COPY_OPERATORS = _name_operators("clone copy_ _to_copy")
_MOVE_OPERATORS = _name_operators(
    """_foreach_copy_ _unsafe_index as_strided_scatter cat constant_pad_nd diag_embed diagonal_scatter embedding flip
    gather index index_copy index_copy_ index_fill index_fill_ index_put index_put_ _index_put_impl_ index_select
    masked_fill masked_fill_ masked_scatter masked_scatter_ masked_select put_ repeat roll scatter scatter_
    select_backward select_scatter slice_backward slice_scatter split_with_sizes_copy stack take tril tril_ triu triu_
    unbind_copy where"""
)
"""These select or move elements without computing on them, so their results inherit the poison."""
_FILL_OPERATORS = _name_operators(
    "_foreach_zero_ bernoulli_ cauchy_ exponential_ fill_ geometric_ log_normal_ normal_ random_ uniform_ zero_"
)
_SELECTOR_NAMES = ("index", "indices", "mask", "condition")
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_MAX_ELEMENT_SEARCHES, _MAX_ELEMENT_SEARCH_BYTES = 8, 1 << 21


@dataclass(slots=True)
class _PoisonState:
    writer: LaunchWrite | None = None  # The latest launch that wrote the storage, until a torch read is reported.
    searched_keys: set[Kernel | Extent] = field(default_factory=set)  # The readers and the views searched for.
    ordered_streams: list[Any] | None = None  # On a GPU: the stream of the fill, then those that have waited for it.
    is_captured: bool = False  # Whether the poison comes from a graph's capture, so that only a replay can search it.
    captured_fill: CapturedFill | None = None

    def require_fill(self) -> None:
        if self.captured_fill:
            self.captured_fill.is_needed = True


def _get_state(storage: torch.UntypedStorage) -> _PoisonState | None:
    return getattr(storage, POISON_STATE, None)


def _covers_storage(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()


def _list_read_tensors(operation: Operation) -> list[torch.Tensor]:
    """Return the operands whose values `operation`, which is not a copy, computes on."""
    name = operation.schema.name
    is_accumulation = "index_put" in name and any(value is True for value in operation.args[3:4])
    if name in _MOVE_OPERATORS and not is_accumulation:
        return [tensor for key, tensor in operation.iterate_named_tensors() if key in _SELECTOR_NAMES]
    if name in _FILL_OPERATORS or operation.kwargs.get("beta") == 0:
        return [tensor for key, tensor in operation.iterate_named_tensors() if key not in ("self", "out")]
    return operation.read + operation.written if name.endswith("_") else operation.read


def _preserves_pattern(source: torch.Tensor, destination: torch.Tensor) -> bool:
    """Return whether a copy leaves poison recognizable. The pattern spans several elements of a narrow type."""
    is_same_type = source.dtype == destination.dtype and source.device == destination.device
    return is_same_type and (source.itemsize >= 4 or source.stride()[-1:] == destination.stride()[-1:])


@cache_per_kernel
def _get_element_search_counter(kernel_info: KernelInfo) -> Iterator[int]:
    return itertools.count()


def _reserve_element_search(writer: LaunchWrite, view: Extent) -> bool:
    """Return whether `view` is among the first small views of a kernel's outputs that torch reads.

    A fault shows early, and the limit bounds the chance of a false match in a long job.
    """
    counter = _get_element_search_counter(writer.launch_info.kernel_info)
    return view.end - view.start <= _MAX_ELEMENT_SEARCH_BYTES and next(counter) < _MAX_ELEMENT_SEARCHES


def mark_poisoned(storage: torch.UntypedStorage) -> None:
    setattr(storage, POISON_STATE, _PoisonState())


def record_empty_launch(launch: Launch, launch_info: LaunchInfo, storages: dict[int, torch.UntypedStorage]) -> None:
    """Record that `launch`, whose grid has no program, left its outputs unwritten."""
    for position in launch_info.kernel_info.writing_sites:
        if (state := _get_state(storages[position])) and not state.writer:
            state.writer = LaunchWrite(launch_info, position, launch.context)


def record_writes(launch: Launch, launch_info: LaunchInfo, storages: dict[int, torch.UntypedStorage]) -> None:
    """Record `launch` as the writer of its outputs."""
    for position in launch_info.kernel_info.writing_sites:
        if not (state := getattr(storages[position], POISON_STATE, None)):
            continue
        # A captured launch has not run, but every replay runs it before the graph's later work.
        if (state.is_captured or not open_captures) and writes_whole_storage(launch_info, position):
            delattr(storages[position], POISON_STATE)
        else:
            state.writer = LaunchWrite(launch_info, position, launch.context)


def _wait_for_fill(state: _PoisonState) -> None:
    """Order the current stream after the fill. A script need not order its first use after the allocation."""
    assert state.ordered_streams
    stream_id, device_index, device_type = state.ordered_streams[0]
    current_stream = torch._C._cuda_getCurrentStream(device_index)
    if current_stream not in state.ordered_streams and not torch._C._cuda_isCurrentStreamCapturing():
        state.ordered_streams.append(current_stream)
        with reentrancy_guard:
            fill_stream = torch.cuda.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)
            torch.cuda.current_stream(device_index).wait_stream(fill_stream)


def wait_for_fills(storages: Iterable[torch.UntypedStorage]) -> bool:
    """Order the current stream after the fills of `storages`. Return whether any of them may hold poison."""
    has_poison = False
    for storage in storages:
        if state := getattr(storage, POISON_STATE, None):
            has_poison = True
            if state.ordered_streams:
                _wait_for_fill(state)
    return has_poison


class UninitializedTracker:
    """Searches are asynchronous on the device that `get_device` returns, and immediate if it is None."""

    def __init__(
        self, publish: Callable[[Finding | UncheckedItem], None], get_device: Callable[[], Device] | None
    ) -> None:
        self._publish, self._get_device = publish, get_device
        self._searchers: set[PoisonSearcher] = set()  # Those with pending results.
        self._prepared_devices: set[int] = set()

    def _is_capturing(self, tensor: torch.Tensor) -> bool:
        """Return whether work on `tensor` goes to a device's graph. The query raises on a machine without a driver."""
        is_on_device = tensor.is_cuda or bool(open_captures and self._get_device)
        return is_on_device and torch._C._cuda_isCurrentStreamCapturing()

    def _poison_in_graph(self, graph: CapturedGraph, storage: torch.UntypedStorage) -> None:
        assert self._get_device
        with reentrancy_guard:
            fill = get_graph_poison(graph, self._get_device()).capture_fill(storage)
        setattr(storage, POISON_STATE, _PoisonState(is_captured=True, captured_fill=fill))

    def poison_tensor(self, tensor: torch.Tensor) -> None:
        if self._is_capturing(tensor):
            is_current = tensor.is_cpu or tensor.get_device() == torch._C._cuda_getDevice()
            if self._get_device and is_current and (graph := get_capturing_graph()):
                self._poison_in_graph(graph, tensor.untyped_storage())
            return
        poison.fill_tensor(tensor)
        if tensor.is_cuda and self._get_device and (index := tensor.get_device()) not in self._prepared_devices:
            self._prepared_devices.add(index)  # The first search may be inside a graph capture, which cannot allocate.
            with reentrancy_guard, torch.cuda.device(index):
                call_outside_memory_pool(get_poison_searcher, self._get_device())
        streams = [torch._C._cuda_getCurrentStream(tensor.get_device())] if tensor.is_cuda else None
        setattr(tensor.untyped_storage(), POISON_STATE, _PoisonState(ordered_streams=streams))

    def prepare_launch(
        self, launch: Launch, launch_info: LaunchInfo, storages: dict[int, torch.UntypedStorage]
    ) -> LaunchInfo:
        """Return `launch_info` with its poison sites set."""
        for site in launch_info.kernel_info.im2col_sites:
            for position in site.origins:
                self._search_im2col_tensor(launch_info, position, storages[position])
        read_arguments = launch_info.kernel_info.read_arguments
        positions = [position for position in read_arguments if self._needs_probe(launch, storages[position])]
        return launch_info.with_poisoned_arguments(positions) if positions else launch_info

    def _search_im2col_tensor(self, launch_info: LaunchInfo, position: int, storage: torch.UntypedStorage) -> None:
        """List the launch as unchecked if the tensor has poison, since no probe tells whether the load reads it."""
        if state := _get_state(storage):
            name, graph = launch_info.parameter_names[position], get_capturing_graph() if self._get_device else None
            reason = f"uninitialized reads: the tensor of the im2col descriptor {name} has unwritten elements"
            state.require_fill()
            item = launch_info.build_unchecked_item(reason)
            self._search_view(storage, launch_info.extents[position], graph, lambda _: self._publish(item))

    def _needs_probe(self, launch: Launch, storage: torch.UntypedStorage) -> bool:
        """Return whether the loads of `storage` need poison probes. It is searched once for each kernel."""
        if not (state := _get_state(storage)):
            return False
        if launch.kernel in state.searched_keys:
            return True
        if self._get_device:
            state.require_fill()
            self._search_for_gate(self._get_device(), launch, storage, is_replayed=state.is_captured)
        elif not poison.contains_pattern(storage):
            delattr(storage, POISON_STATE)
            return False
        state.searched_keys.add(launch.kernel)
        return True

    def _search_for_gate(
        self, device: Device, launch: Launch, storage: torch.UntypedStorage, *, is_replayed: bool
    ) -> None:
        """Enqueue the search for `launch`. Unless `is_replayed`, that of a captured launch runs now and only once."""
        is_captured = get_capturing_graph() is not None
        with device.suspend_capture() if is_captured else contextlib.nullcontext():
            stream = device.get_current_stream() if is_captured and not is_replayed else launch.stream
            searcher = get_poison_searcher(device)
        with device.suspend_capture() if is_captured and not is_replayed else contextlib.nullcontext():
            searcher.open_gate_if_poisoned(launch.kernel, stream, storage.data_ptr(), storage.nbytes())

    def before_operation(self, operation: Operation) -> None:
        """Search the operands that `operation` reads. At least one of its operands may hold poison."""
        if not operation.schema.is_opaque and operation.schema.name not in _COPY_OPERATORS:
            for tensor in _list_read_tensors(operation):
                self.check_read(tensor, Access(*operation.site[:2], operation.schema.name))

    def after_operation(self, operation: Operation) -> None:
        """Update the state of the tensors that `operation` wrote. At least one of its operands may hold poison."""
        name, sources = operation.schema.name, operation.read
        if name in _COPY_OPERATORS and sources and operation.written:
            if not _preserves_pattern(sources[0], operation.written[0]):
                self.check_read(sources[0], Access(*operation.site[:2], name))
                sources = []
        elif name not in _MOVE_OPERATORS:
            sources = []
        states = [state for tensor in sources if (state := _get_state(tensor.untyped_storage()))]
        for tensor in operation.written:
            storage = tensor.untyped_storage()
            if states and tensor.device == sources[0].device:
                state = vars(storage).setdefault(POISON_STATE, _PoisonState())
                state.writer = next((source.writer for source in states if source.writer), state.writer)
                state.searched_keys.clear()
                for source in states:
                    source.require_fill()
                    state.is_captured |= source.is_captured
            elif not operation.schema.is_opaque and name not in _MOVE_OPERATORS and _covers_storage(tensor):
                vars(storage).pop(POISON_STATE, None)

    def check_read(self, tensor: torch.Tensor, reader: Access) -> None:
        """Report the poisoned elements of `tensor`, which `reader` reads, if a launch has written its storage."""
        state = _get_state(tensor.untyped_storage())
        if not (state and (writer := state.writer)):
            return
        graph = None
        if self._is_capturing(tensor):
            graph = get_capturing_graph() if self._get_device else None
            if not graph or writes_whole_storage(writer.launch_info, writer.position):
                return
            state.require_fill()
        view = get_tensor_extent(tensor)
        if view in state.searched_keys or view.start == view.end:
            return
        state.searched_keys.add(view)
        on_found = functools.partial(self._report_read, state, writer, view, reader)
        try:
            with reentrancy_guard:
                if not graph and tensor.dtype in _HALF_DTYPES and _reserve_element_search(writer, view):
                    self._search_view(tensor.untyped_storage(), view, graph, on_found, tests_elements=True)
                self._search_view(tensor.untyped_storage(), view, graph, on_found)
        except Exception as error:
            self._publish(writer.launch_info.build_unchecked_item(f"uninitialized reads: {describe_error(error)}"))

    def _search_view(
        self,
        storage: torch.UntypedStorage,
        view: Extent,
        graph: CapturedGraph | None,
        on_found: Callable[[poison.PoisonedElements], None],
        tests_elements: bool = False,
    ) -> None:
        """Search `view` on the current stream, which `graph` may be capturing."""
        if not self._get_device:
            find_elements = poison.find_isolated_elements if tests_elements else poison.find_poisoned_elements
            if elements := find_elements(storage, view):
                on_found(elements)
        elif graph:
            searcher = get_graph_poison(graph, device := self._get_device()).get_searcher()
            searcher.search_view(view, device.get_current_stream(), on_found)
        else:
            is_cuda, index = storage.device.type == "cuda", storage.device.index
            is_current = not is_cuda or index == torch._C._cuda_getDevice()
            with contextlib.nullcontext() if is_current else torch.cuda.device(index):
                self._searchers.add(searcher := get_poison_searcher(self._get_device()))
                stream = torch._C._cuda_getCurrentRawStream(index) if is_cuda else 0
                searcher.search_view(view, stream, on_found, tests_elements)

    def _report_read(
        self, state: _PoisonState, writer: LaunchWrite, view: Extent, reader: Access, elements: poison.PoisonedElements
    ) -> None:
        if writer.is_reported:  # Later reads have the same cause.
            return
        writer.is_reported = True
        if state.writer is writer:
            state.writer = None
        index = list(view.get_element_index(elements.first_address) or ())
        count = format_count(elements.element_count, "element")
        message = (
            f"{reader.op} reads {count} that this launch left unwritten since "
            f"torch.empty, the first at index {index} of an operand of shape {tuple(view.shape)}"
        )
        self._publish(writer.build_warning(Kind.UNINITIALIZED_READ, message, reader, count=elements.element_count))

    def record_replay(self, graph: CapturedGraph) -> None:
        if (graph_poison := graph_poisons.get(graph)) and graph_poison.searcher:
            self._searchers.add(graph_poison.searcher)

    def flush(self) -> None:
        """Wait for the pending searches, and publish their findings."""
        while self._searchers:
            self._searchers.pop().flush()

    def discard_pending(self) -> None:
        """Drop the pending searches after a fork: they belong to the parent process."""
        self._searchers.clear()
