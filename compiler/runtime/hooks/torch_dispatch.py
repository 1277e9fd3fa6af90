"""Hooks that report torch operations, on every thread, to a `DispatchListener`."""

from __future__ import annotations

import concurrent.futures.thread
import contextlib
import functools
import numbers
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode

from tritonkit.compiler.compat.launch_context import ALLOCATION_SITE
from tritonkit.compiler.findings.stacks import CallSite, find_call_site
from tritonkit.compiler.happens_before.vector_clock import Timestamp
from tritonkit.compiler.runtime.hooks.streams import collect_recorded_stamps
from tritonkit.compiler.runtime.hooks.tensor_subclasses import allow_subclass_construction
from tritonkit.compiler.runtime.patching import HandlerStack, SharedContext, hook_function
from tritonkit.compiler.runtime.reentrancy import disable_dynamo, reentrancy_guard

_BASE_TENSOR_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
_is_cuda = operator.attrgetter("is_cuda")
_SEQUENCE_TYPES, _STRIDED, _OpOverload = (list, tuple), torch.strided, torch._ops.OpOverload
_UNINITIALIZED_FACTORIES = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_METADATA_OPS = "record_stream set_ resize_ resize_as_ is_pinned is_same_size is_set_to _unsafe_view".split()
_NAMESPACES_WITHOUT_ACCESSES = ("", "higher_order", "prim", "profiler")
_KERNEL_DISPATCH_KEYS = ("", "CPU", "CUDA", "CompositeExplicitAutograd")
_BACKEND_KEYS = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
_COPY_OPS = ("copy_", "clone", "_to_copy", "_local_scalar_dense")
_VIEW_OR_COPY_OPS = "to contiguous reshape reshape_as flatten ravel pin_memory resolve_conj resolve_neg".split()
COMPOSITE_KEY = DispatchKey.CompositeImplicitAutograd
_DATA_DEPENDENT_TAGS = frozenset((torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape))
_AUTOGRAD_SITE = (torch.autograd.__file__, 1, "backward")  # For a worker thread of autograd, which has no user frame.


@dataclass(slots=True)
class Operation:
    """One dispatched call of a torch operator that accesses tensor data."""

    schema: OperatorSchema
    args: Sequence[Any]
    kwargs: dict[str, Any]
    site: CallSite
    read: list[torch.Tensor]
    written: list[torch.Tensor]  # After the call, this includes `created`.
    created: Sequence[torch.Tensor] = ()  # The results that are new tensors.
    may_hold_poison: bool = False  # For the listener's own use, between its two calls.

    def iterate_named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each tensor argument with the name of its parameter."""
        for name, value in (*zip(self.schema.parameter_names, self.args, strict=False), *self.kwargs.items()):
            for tensor in collect_tensors(value) if self.schema.accesses_arguments else ():
                yield name, tensor

    @property
    def is_on_device(self) -> bool:
        return is_emulating_device() or any(map(_is_cuda, self.read + self.written))

    @property
    def is_memcpy(self) -> bool:
        """Whether the driver copies the bytes without launching a kernel."""
        if not (self.schema.is_copy and (tensors := self.read + self.written)):
            return False
        source, destination = tensors[0], tensors[-1]
        is_same_format = source.dtype == destination.dtype and source.shape == destination.shape
        return source.device != destination.device or (
            is_same_format and source.is_contiguous() and destination.is_contiguous()
        )


class DispatchListener(Protocol):
    def before_operation(self, operation: Operation) -> None: ...

    def after_operation(self, operation: Operation, side_stamps: Sequence[Timestamp]) -> None:
        """Handle a dispatched operation. `side_stamps` identifies the work that a collective put on its streams."""

    def on_allocation(self, tensor: torch.Tensor) -> None:
        """Handle the allocation of `tensor`, which is uninitialized."""

    def on_host_read(self, tensor: torch.Tensor, name: str) -> None:
        """Handle a copy of the emulated CUDA tensor `tensor` to the host, by the function `name`."""

    def on_record_stream(self, tensor: torch.Tensor) -> None:
        """Handle a call of `tensor.record_stream`."""

    def mark_shared(self, storage: torch.UntypedStorage) -> None:
        """Record that another process has an IPC handle of `storage`."""


class _ThreadState(threading.local):
    mode_depth = 0
    emulation: contextlib.AbstractContextManager[object] | None = None


_listeners, _state = HandlerStack[DispatchListener](), _ThreadState()
emulated_kernels: dict[str, Callable[..., Any]] = {}
"""By operator name, a replacement of the CPU kernel on the emulated device. It receives the operator first."""
observed_threads = set[threading.Thread]()
"""The threads whose operations reach the listener."""


@contextlib.contextmanager
def emulate_device_operation(function_mode: contextlib.AbstractContextManager[object] | None = None) -> Iterator[None]:
    """Treat the CPU operations inside the block as CUDA operations.

    `function_mode` is the mode that emulates CUDA tensors. It is entered again for a kernel written in Python.
    """
    previous, _state.emulation = _state.emulation, function_mode or contextlib.nullcontext()
    try:
        yield
    finally:
        _state.emulation = previous


def is_emulating_device() -> bool:
    return _state.emulation is not None


def notify_record_stream(tensor: torch.Tensor, stream: Any) -> None:
    """Emulate `tensor.record_stream(stream)`."""
    if listener := _listeners.current:
        listener.on_record_stream(tensor)


def notify_allocation(tensor: torch.Tensor) -> None:
    """Report that the replay of an emulated graph allocates `tensor` again."""
    if listener := _listeners.current:
        with reentrancy_guard:
            listener.on_allocation(tensor)


def notify_host_read(tensor: torch.Tensor, name: str) -> None:
    """Report that the function `name` copies the emulated CUDA tensor `tensor` to the host."""
    if (listener := _listeners.current) and not reentrancy_guard.depth and collect_tensors(tensor):
        listener.on_host_read(tensor, name)


def get_caller_location() -> tuple[str, int]:
    """Return the file and line of the innermost frame outside torch, Triton and tritonkit."""
    return (find_call_site() or _AUTOGRAD_SITE)[:2]


def collect_tensors(values: Any) -> list[torch.Tensor]:
    """Return the plain strided tensors in `values`, which may be a nested sequence."""
    if type(values) in _BASE_TENSOR_TYPES:
        return [values] if values.layout is _STRIDED and not values.is_nested else []
    if not isinstance(values, (list, tuple)):
        return []
    if _BASE_TENSOR_TYPES.issuperset(map(type, values)):  # An optimizer passes hundreds.
        return [tensor for tensor in values if tensor.layout is _STRIDED and not tensor.is_nested]
    return [tensor for value in values for tensor in collect_tensors(value)]


@dataclass(frozen=True, slots=True)
class OperatorSchema:
    """How an operator accesses memory. `written_keys` has the index and the name of each mutated argument."""

    name: str = ""
    is_uninitialized: bool = False
    accesses_data: bool = False  # False for views.
    accesses_arguments: bool = False
    written_keys: frozenset[int | str] = frozenset()
    parameter_names: tuple[str, ...] = ()
    tensor_indices: tuple[int, ...] = ()  # Of an operator of torch's own.
    is_opaque: bool = False  # A custom operator or a collective, which may access any part of its tensors, or none.
    is_collective: bool = False
    is_copy: bool = False
    is_view_or_copy: bool = False  # As `to`, `reshape` and `contiguous`, which only autograd decomposes.
    python_kernel_keys: frozenset[str] = frozenset()  # How `torch.library` would list a kernel written in Python.
    depends_on_data: bool = False  # Whether the shape of its result, or a scalar result, depends on its inputs' values.

    def is_variable(self) -> bool:
        """Return whether calls on tensors of the same geometry can differ in their accesses or result shapes."""
        return self.is_opaque or self.depends_on_data or self.has_python_kernel()

    def has_python_kernel(self) -> bool:
        return not torch.library._impls.isdisjoint(self.python_kernel_keys)

    def has_python_cpu_kernel(self) -> bool:
        return any(key.endswith("/CPU") for key in self.python_kernel_keys & torch.library._impls)


_schemas_by_id: dict[int, OperatorSchema] = {}  # An operator's own `__hash__` is written in Python, and is slower.


@functools.cache  # This keeps `function` alive, so its id stays unique.
def get_schema(function: Any) -> OperatorSchema:
    return _schemas_by_id.setdefault(id(function), _build_schema(function))


def _build_schema(function: Any) -> OperatorSchema:
    if (namespace := getattr(function, "namespace", "")) in _NAMESPACES_WITHOUT_ACCESSES:
        return OperatorSchema()
    name, is_opaque = function.overloadpacket.__name__, namespace != "aten"
    written_keys = frozenset(
        key
        for index, argument in enumerate(function._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or (namespace == "c10d" and not argument.name.startswith("input"))  # Its schemas do not mark mutation.
        for key in (index, argument.name)
    )
    python_kernel_keys = frozenset(f"{function.name().replace('::', '/')}/{key}" for key in _KERNEL_DISPATCH_KEYS)
    if is_opaque:
        return OperatorSchema(
            f"torch.ops.{namespace}.{name}",
            accesses_data=not function.is_view and name != "wait_tensor",
            accesses_arguments=True,
            written_keys=written_keys,
            is_opaque=True,
            is_collective="c10d" in namespace,
            python_kernel_keys=python_kernel_keys,
        )
    accesses_data = not function.is_view and name not in _METADATA_OPS and torch.Tag.inplace_view not in function.tags
    accesses_arguments = not name.endswith("_like") and not name.startswith("new_")
    return OperatorSchema(
        f"torch.{name}",
        name in _UNINITIALIZED_FACTORIES and not written_keys,
        accesses_data,
        accesses_arguments,
        written_keys,
        tuple(argument.name for argument in function._schema.arguments),
        tuple(index for index, argument in enumerate(function._schema.arguments) if str(argument.type) == "Tensor"),
        is_copy=name in _COPY_OPS,
        is_view_or_copy=name in _VIEW_OR_COPY_OPS and function.has_kernel_for_dispatch_key(COMPOSITE_KEY),
        depends_on_data=not _DATA_DEPENDENT_TAGS.isdisjoint(function.tags),
        python_kernel_keys=python_kernel_keys,
    )


def call_with_mode(mode: TorchDispatchMode, function: Any, args: Any, kwargs: Any) -> Any:
    """Call the backend kernel of `function` with `mode` active, which torch removes while a mode handles a call."""
    has_selector = function.has_kernel_for_dispatch_key(DispatchKey.BackendSelect)
    keys = DispatchKeySet(DispatchKey.BackendSelect if has_selector else DispatchKey.Undefined)
    for argument in (*args, *kwargs.values()):
        for value in argument if isinstance(argument, _SEQUENCE_TYPES) else (argument,):
            if isinstance(value, torch.Tensor):
                keys |= torch._C._dispatch_keys(value) & _BACKEND_KEYS
    schema = get_schema(function)
    emulation = _state.emulation if schema.is_opaque and schema.has_python_kernel() else None
    if emulation and function.has_kernel_for_dispatch_key(DispatchKey.CUDA):
        keys = DispatchKeySet(DispatchKey.CUDA)
    call_kernel = functools.partial(function._handle.redispatch_boxed, keys)
    if any(isinstance(args[index], numbers.Number) for index in schema.tensor_indices if index < len(args)):
        # A redispatch rejects a number for a tensor parameter, as in `x + 1`. Torch wraps it in a host tensor.
        keys |= DispatchKeySet(DispatchKey.CPU)
        call_kernel = functools.partial(function._op_dk, torch._ops.resolve_key(function, keys.highestPriorityTypeId()))
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        with emulation or contextlib.nullcontext():
            return call_kernel(*args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


class _ListenerMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @disable_dynamo
    def __torch_dispatch__(self, function: Any, subclasses: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema, listener = _schemas_by_id.get(id(function)) or get_schema(function), _listeners.current
        call_operator = function._op if type(function) is _OpOverload else function  # This skips a Python wrapper.
        if not listener or reentrancy_guard.depth:
            return call_operator(*args, **kwargs)
        if not schema.accesses_data:
            # Inference mode skips autograd, which decomposes these. The operand may be a number.
            if schema.is_view_or_copy and not subclasses and not getattr(args[0], "is_nested", False):
                torch._C._push_on_torch_dispatch_stack(self)
                try:  # `call_with_mode` would double the time of a `reshape`.
                    return function._op_dk(COMPOSITE_KEY, *args, **kwargs)
                finally:
                    torch._C._pop_torch_dispatch_stack(None)
            if schema.name == "torch.record_stream" and collect_tensors(args[0]):
                listener.on_record_stream(args[0])
            return call_operator(*args, **kwargs)
        site = find_call_site(1)
        if schema.is_uninitialized:
            if collect_tensors(result := call_operator(*args, **kwargs)):
                setattr(result.untyped_storage(), ALLOCATION_SITE, site)
                listener.on_allocation(result)
            return result
        # A kernel that is not torch's own may allocate tensors and leave them unwritten. The modes of a compiler, which
        # are the only ones below this one, run no kernel.
        is_entered = (schema.is_opaque or schema.has_python_kernel()) and not torch._C._len_torch_dispatch_stack()
        if is_entered and subclasses and not schema.is_collective:
            return NotImplemented  # The subclass unwraps its tensors and dispatches again, with this mode active.
        operation = Operation(schema, args, kwargs, site or _AUTOGRAD_SITE, [], [])
        read, written = operation.read, operation.written
        if schema.accesses_arguments:
            written_keys = schema.written_keys
            for key, value in (*enumerate(args), *kwargs.items()) if kwargs else enumerate(args):
                if type(value) in _BASE_TENSOR_TYPES:  # `collect_tensors`, inlined.
                    if value.layout is _STRIDED and not value.is_nested:
                        (written if key in written_keys else read).append(value)
                elif type(value) in _SEQUENCE_TYPES:
                    (written if key in written_keys else read).extend(collect_tensors(value))
        listener.before_operation(operation)
        side_stamps: Sequence[Timestamp] = ()
        if schema.is_collective:
            with collect_recorded_stamps() as side_stamps:
                result = function(*args, **kwargs)
        elif _state.emulation and schema.name in emulated_kernels and not schema.has_python_cpu_kernel():
            result = emulated_kernels[schema.name](function, *args, **kwargs)
        elif is_entered:
            result = call_with_mode(self, function, args, kwargs)
        else:
            result = call_operator(*args, **kwargs)
        if not schema.written_keys:
            operation.created = created = collect_tensors(result)
            written += created
            for tensor in created:
                tensor.untyped_storage().__dict__.setdefault(ALLOCATION_SITE, site)
        listener.after_operation(operation, side_stamps)
        return result


@contextlib.contextmanager
def _pop_user_modes() -> Iterator[None]:
    """Remove the script's own dispatch modes from the top of this thread's stack during the block."""
    modes = []
    while depth := torch._C._len_torch_dispatch_stack():
        if isinstance(mode := torch._C._get_dispatch_stack_at(depth - 1), _ListenerMode) or hasattr(mode, "_mode_key"):
            break
        modes.append(torch._C._pop_torch_dispatch_stack(None))
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_dispatch_stack(mode)


@contextlib.contextmanager
def _push_mode() -> Iterator[None]:
    """Push `_ListenerMode` at most once on this thread. Its `__enter__` would set process-wide flags.

    It goes below the script's modes, because the lowest mode is the one that calls an operator's kernel.
    """
    if not _state.mode_depth:
        observed_threads.add(threading.current_thread())
        with _pop_user_modes():
            torch._C._push_on_torch_dispatch_stack(_ListenerMode())  # type: ignore[no-untyped-call]
    _state.mode_depth += 1
    try:
        yield
    finally:
        _state.mode_depth -= 1
        if not _state.mode_depth:
            with _pop_user_modes():
                torch._C._pop_torch_dispatch_stack(None)
            observed_threads.discard(threading.current_thread())


def is_thread_observed() -> bool:
    """Return whether this thread's operations reach the listener.

    This is false on a Python thread that was started before the hooks. Autograd's threads inherit the dispatch mode.
    """
    return bool(_state.mode_depth) or isinstance(threading.current_thread(), threading._DummyThread)


def _call_observed(original: Callable[..., None], /, *args: Any) -> None:
    with _push_mode():
        original(*args)


def _export_storage(original: Callable[..., Any], storage: torch.UntypedStorage, *args: Any) -> Any:
    if listener := _listeners.current:
        listener.mark_shared(storage)
    return original(storage, *args)


def _import_storage(original: Callable[..., torch.UntypedStorage], *args: Any) -> torch.UntypedStorage:
    storage = original(*args)
    if listener := _listeners.current:
        listener.mark_shared(storage)
    return storage


@SharedContext
@contextlib.contextmanager
def _process_hooks() -> Iterator[None]:
    with (
        hook_function(threading.Thread, "_bootstrap_inner", _call_observed),
        hook_function(concurrent.futures.thread._WorkItem, "run", _call_observed),  # The pool may predate the hooks.
        allow_subclass_construction(),
        hook_function(torch.UntypedStorage, "_share_cuda_", _export_storage),
        hook_function(torch.UntypedStorage, "_new_shared_cuda", _import_storage),
    ):
        yield


@contextlib.contextmanager
def observe_operations(listener: DispatchListener) -> Iterator[None]:
    with _listeners.register(listener), _process_hooks, _push_mode():
        yield
