"""Emulated CUDA tensors.

An emulated CUDA tensor is a CPU tensor whose storage has the attribute `_CUDA_TAG`. It reports the device `cuda:0`, but
only to code outside torch, and to Inductor. A transfer between a tagged and an untagged tensor copies, like one between
devices.
"""

import contextlib
import functools
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch.autograd_function import custom_function_call
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._pytree import tree_leaves, tree_map_only

from tritonkit.compiler.runtime.hooks.cuda_emulation.allocations import Allocation
from tritonkit.compiler.runtime.hooks.cuda_emulation.autocast import apply_cuda_autocast
from tritonkit.compiler.runtime.hooks.cuda_emulation.operators import call_in_float32, encode_one_hot
from tritonkit.compiler.runtime.hooks.cuda_emulation.streams import find_capture, require_no_capture, wait_for_stream
from tritonkit.compiler.runtime.hooks.torch_dispatch import emulate_device_operation, notify_host_read
from tritonkit.compiler.runtime.reentrancy import disable_dynamo, reentrancy_guard

_CUDA_TAG, _PINNED_TAG = "_tritonkit_on_cuda", "_tritonkit_pinned"
_CPU, CUDA_DEVICE = torch.device("cpu"), torch.device("cuda", 0)
_STORAGE_DEVICE = torch.device("cpu")
"""The device of an emulated tensor as torch's own code sees it. As an argument, this object means `CUDA_DEVICE`."""
_TRANSFER_METHODS = (torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.cpu)
_DEVICE_AWARE_MODULES = (
    "torch._inductor",
    "torch._higher_order_ops.associative_scan",
    "torch._dynamo.device_interface",
    "torch._dynamo.variables.torch",
    "torch.nn.attention.flex_attention",
    "torch.optim",
    "torch.utils._triton",
)
_DEVICE_AWARE_FUNCTIONS = ("_get_device_with_index", "clone_input", "pack_to_cpu")
"""Torch's helpers of `get_default_device`, `opcheck` and `save_on_cpu`, which also see a tensor's emulated device."""
_GROUPING_MODULES = ("torch.nn.utils.clip_grad", "torch.optim.adagrad", "torch.optim.adam", "torch.optim.sgd")
"""They move tensors to a device that torch's C++ code has read from others, and never to the host."""
_TORCH_NAMESPACES = ("aten", "prim", "prims", "profiler", "inductor", "c10d", "_c10d_functional")
_RNG_OPERATOR_NAMES = ("run_and_save_rng_state", "run_with_rng_state")
_SEED_OPERATOR_NAMES = ("prims::inductor_seed", "prims::inductor_seeds")  # Their last parameter is the device.
_MISSING_16_BIT_KERNEL = re.compile(r"(not implemented for '|dtype |tensors of type: )(Half|BFloat16|ComplexHalf)'?$")
_FAKE_MODE_KEY = torch._C._TorchDispatchModeKey.FAKE
_ALIASING_FACTORIES = (torch.as_tensor, torch.asarray)
_UPLOADING_FACTORIES = (*_ALIASING_FACTORIES, torch.tensor, torch.Tensor.new_tensor)
_BLOCKING_READ_NAMES = (
    "item tolist __bool__ __int__ __float__ __complex__ __index__ __format__ __repr__ __contains__ equal allclose "
    "is_nonzero nonzero argwhere masked_select unique unique_consecutive bincount"
)
_BLOCKING_READS = frozenset(
    getattr(owner, name)
    for owner in (torch, torch.Tensor)
    for name in _BLOCKING_READ_NAMES.split()
    if hasattr(owner, name)
)
_METADATA_METHOD_NAMES = "data_ptr dim element_size is_contiguous numel size storage_offset stride"
_METADATA_READS = frozenset(
    [getattr(torch.Tensor, name) for name in _METADATA_METHOD_NAMES.split()]
    + [getattr(torch.Tensor, name).__get__ for name in ("dtype", "layout", "ndim", "requires_grad", "shape")]
)
_EMULATED_PROPERTIES: dict[Any, Any] = {
    torch.Tensor.device.__get__: CUDA_DEVICE,
    torch.Tensor.is_cuda.__get__: True,  # type: ignore[attr-defined]
    torch.Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
    torch.Tensor.get_device: 0,
}


class _ThreadState(threading.local):
    is_in_device_call = False


_state = _ThreadState()
wrapper_classes = set[type]()
"""The tensor subclasses whose `__torch_dispatch__` runs inside the mode."""


def is_in_device_call() -> bool:
    """Return whether this thread's innermost call of a torch function computes on the emulated device."""
    return _state.is_in_device_call


def _call_with_location(on_cuda: bool, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    previous, _state.is_in_device_call = _state.is_in_device_call, on_cuda
    try:
        if on_cuda and torch.is_autocast_enabled("cuda"):
            with apply_cuda_autocast():
                return function(*args, **kwargs)
        if on_cuda and torch.is_autocast_enabled("cpu"):
            with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutocastCPU, True):
                return function(*args, **kwargs)
        return function(*args, **kwargs)
    finally:
        _state.is_in_device_call = previous


def is_cuda_device(device: Any) -> bool:
    return device is _STORAGE_DEVICE or isinstance(device, int) or str(device).startswith("cuda")


def _get_tag_owner(tensor: torch.Tensor) -> object:
    """Return the storage of `tensor`, or the tensor itself if it has none, as a sparse tensor."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    try:
        return torch._C.TensorBase.untyped_storage(tensor)
    except RuntimeError:
        return tensor


def has_cuda_tag(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        with torch._C.DisableTorchFunction():
            value = _get_tag_owner(value)
    elif not isinstance(value, torch.UntypedStorage):
        return False
    return _CUDA_TAG in vars(value)


def has_pinned_tag(tensor: torch.Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return _PINNED_TAG in vars(_get_tag_owner(tensor))


def _list_tag_owners(values: Any) -> list[object]:
    leaves = tree_leaves(values) if isinstance(values, (tuple, list)) else [values]
    with torch._C.DisableTorchFunction():
        return [
            _get_tag_owner(leaf) if isinstance(leaf, torch.Tensor) else leaf
            for leaf in leaves
            if isinstance(leaf, (torch.Tensor, torch.UntypedStorage))
        ]


def add_cuda_tag(values: Any, operands: Any = ()) -> Any:
    """Tag the tensors and storages in `values`, except those that alias a host tensor in `operands`."""
    for owner in _list_tag_owners(values):
        if _CUDA_TAG not in vars(owner) and not any(owner is other for other in _list_tag_owners(operands)):
            vars(owner)[_CUDA_TAG] = Allocation(owner.nbytes()) if isinstance(owner, torch.UntypedStorage) else True
    return values


def _add_pinned_tag(tensor: torch.Tensor) -> torch.Tensor:
    vars(_get_tag_owner(tensor))[_PINNED_TAG] = True
    return tensor


def _get_default_device_keyword(function: Any) -> dict[str, torch.device]:
    """Return the keyword that `torch.set_default_device` would add to a call. Its mode is below all others."""
    mode = torch._C._get_function_stack_at(0)
    return {"device": mode.device} if isinstance(mode, DeviceContext) and function in _device_constructors() else {}


def is_user_frame(frame: types.FrameType | None) -> bool:
    """Return whether `frame` sees the emulated device: it is outside torch and tritonkit, or device-aware."""
    module_name = frame.f_globals.get("__name__", "") if frame else ""
    return module_name.partition(".")[0] not in ("torch", "tritonkit") or module_name.startswith(_DEVICE_AWARE_MODULES)


def _is_called_from_user_code(function: Any) -> bool:
    """Return whether the caller of `function` sees the emulated device. Handlers that forward the call do not count."""
    frame: types.FrameType | None = sys._getframe(3)
    while (
        frame
        and frame.f_code.co_name == "__torch_function__"
        and any(type(value) is type(function) and value == function for value in frame.f_locals.values())
    ):
        frame = frame.f_back
    return (frame is not None and frame.f_code.co_name in _DEVICE_AWARE_FUNCTIONS) or is_user_frame(frame)


def _transfer_tensor(function: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    is_non_blocking = kwargs.get("non_blocking") or next((arg for arg in args if isinstance(arg, bool)), False)
    if function is not torch.Tensor.to:
        to_cuda, args, kwargs = function is torch.Tensor.cuda, (), {"memory_format": kwargs.get("memory_format")}
    elif args and isinstance(args[0], torch.Tensor):
        to_cuda = has_cuda_tag(args[0])
    elif has_cuda_tag(tensor) and sys._getframe(2).f_globals.get("__name__", "").startswith(_GROUPING_MODULES):
        to_cuda, args = True, tree_map_only(torch.device, lambda _: _CPU, args)
        kwargs = tree_map_only(torch.device, lambda _: _CPU, kwargs)
    elif args and isinstance(args[0], (str, int, torch.device)):
        to_cuda, args = is_cuda_device(args[0]), (_CPU if is_cuda_device(args[0]) else args[0], *args[1:])
    elif (device := kwargs.get("device")) is not None:
        to_cuda, kwargs["device"] = is_cuda_device(device), _CPU if is_cuda_device(device) else device
    else:
        to_cuda = has_cuda_tag(tensor)
    crosses_devices = to_cuda != has_cuda_tag(tensor)
    if crosses_devices and not to_cuda:
        if not is_non_blocking and _is_called_from_user_code(function):
            require_no_capture("a copy to the host")
        notify_host_read(tensor, "torch._to_copy")
    with emulate_device_operation() if to_cuda or crosses_devices else contextlib.nullcontext():
        moved = _call_with_location(to_cuda and not crosses_devices, tensor.to, args, kwargs)
        if crosses_devices and isinstance(moved, tuple(wrapper_classes)):  # It moves its inner tensors itself.
            moved = torch.ops.aten._to_copy.default(moved, device=CUDA_DEVICE if to_cuda else _CPU)
        elif crosses_devices and moved is tensor:
            moved = _call_with_location(False, moved.clone, (), {})
    if crosses_devices and not is_non_blocking:
        wait_for_stream()
    return add_cuda_tag(moved) if to_cuda else moved


def _convert_type(tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Emulate `Tensor.type`, where a name such as "torch.cuda.FloatTensor" selects a device too."""
    if dtype is None:
        return tensor.type().replace("torch.", "torch.cuda." if has_cuda_tag(tensor) else "torch.", 1)
    if isinstance(dtype, torch.dtype):
        return _transfer_tensor(torch.Tensor.to, tensor, dtype, *args, **kwargs)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    like = torch.empty(0, device=_CPU).type(name.replace(".cuda.", "."))
    return _transfer_tensor(torch.Tensor.to, tensor, "cuda" if ".cuda." in name else "cpu", like.dtype, *args, **kwargs)


def is_fake_mode_active() -> bool:
    """Return whether new tensors are fake. Inductor suspends the mode with `no_dispatch` to benchmark real ones."""
    is_entered = torch._C._get_dispatch_mode(_FAKE_MODE_KEY) is not None
    return is_entered and not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def _is_traced(args: Any) -> bool:
    """Return whether a call with `args` computes on fake tensors, which need no emulation to have a CUDA device."""
    return is_fake_mode_active() or (len(args) > 0 and isinstance(args[0], FakeTensor))


def _is_blocking_read(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the host needs the values of a device tensor, for the call's result or for its shape."""
    if function is torch.Tensor.__getitem__:
        indices = args[1] if isinstance(args[1], tuple) else args[1:]
        return any(has_cuda_tag(index) and index.dtype is torch.bool for index in indices)
    return function in _BLOCKING_READS or (function is torch.where and len(args) + len(kwargs) == 1)


def _is_blocking_copy(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the call copies between the host and the device, without `non_blocking`."""
    if function in _UPLOADING_FACTORIES:
        return len(args) > 0 and not has_cuda_tag(args[function is torch.Tensor.new_tensor and len(args) > 1])
    is_non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2] is True)
    return function is torch.Tensor.copy_ and not is_non_blocking and not all(map(has_cuda_tag, args[:2]))


def _lacks_16_bit_kernel(error: RuntimeError, function: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether `error` says that the CPU cannot run an operator in 16 bits, and the call mutates nothing."""
    name = getattr(function, "__name__", "_")
    is_functional = not (name.endswith("_") or name in ("backward", "grad") or "out" in kwargs)
    return is_functional and _MISSING_16_BIT_KERNEL.search(str(error)) is not None


def _has_user_torch_function(subclass: Any) -> bool:
    module_name = getattr(subclass.__torch_function__, "__module__", None)
    return module_name is not None and module_name.partition(".")[0] != "torch"


def _resolve_custom_operator(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the overload that the call selects, if it is a library's operator and no other handler awaits the call."""
    if isinstance(function, torch._ops.OpOverloadPacket) and not function._qualified_op_name.startswith("aten::"):
        function = getattr(function, torch._C._jit_resolve_packet(function._qualified_op_name, *args, **kwargs))
    is_custom = type(function) is torch._ops.OpOverload and function.namespace not in _TORCH_NAMESPACES
    return function if is_custom and not torch.overrides.has_torch_function((*args, *kwargs.values())) else None


def _dispatch_custom_function(*args: Any) -> Any:
    """Apply a `torch.autograd.Function` under `torch.func`, without showing the call to a mode again."""
    keys = torch._ops._compute_keyset(args, {}, custom_function_call.non_fallthrough_keys)
    return custom_function_call.dispatch(keys.highestPriorityTypeId(), *args)


def are_tags_complete() -> bool:
    """Return whether an untagged tensor is on the host. Autograd and tensor subclasses allocate outside the mode."""
    has_mode = any(isinstance(mode, CudaEmulationMode) for mode in torch.overrides._get_current_function_mode_stack())
    return has_mode and torch._C._current_graph_task_id() < 0


def _get_property(function: Any, tensor: torch.Tensor) -> Any:
    if not has_cuda_tag(tensor):
        return function(tensor)
    if _is_called_from_user_code(function):
        return _EMULATED_PROPERTIES[function]
    return _STORAGE_DEVICE if _EMULATED_PROPERTIES[function] is CUDA_DEVICE else function(tensor)


class CudaEmulationMode(TorchFunctionMode):
    @disable_dynamo
    def __torch_function__(self, function: Any, subclasses: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or function in _METADATA_READS or _is_traced(args):
            return function(*args, **(kwargs or {}))
        if reentrancy_guard.depth and not kwargs and len(args) == 1 and function not in _TRANSFER_METHODS:
            return function(*args)  # A tool reads a tensor's metadata, dozens of times in each launch.
        if subclasses and torch._C._is_torch_function_enabled() and any(map(_has_user_torch_function, subclasses)):
            return NotImplemented  # The subclass handles the call, with this mode still active.
        if function in _EMULATED_PROPERTIES:
            return _get_property(function, *args)
        kwargs = dict(kwargs or {})
        if function in _TRANSFER_METHODS:
            return _transfer_tensor(function, *args, **kwargs)
        if function is torch.ops.prims.device_put.default:
            return _transfer_tensor(torch.Tensor.to, *args[:2], non_blocking=any(args[2:]), copy=True)
        if function is torch.Tensor.type_as:
            return _transfer_tensor(torch.Tensor.to, *args, *kwargs.values())
        if function is torch.Tensor.type:
            return _convert_type(*args, **kwargs)
        if function is torch.Tensor.pin_memory:
            return args[0] if has_pinned_tag(args[0]) else _add_pinned_tag(args[0].clone())
        if function is torch.Tensor.is_pinned:
            return has_pinned_tag(args[0])
        if kwargs.get("pin_memory"):
            return _add_pinned_tag(self.__torch_function__(function, (), args, kwargs | {"pin_memory": False}))
        if function is torch.nn.functional.scaled_dot_product_attention and not torch._C._get_math_sdp_enabled():
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):  # The CPU has no other backend.
                return self.__torch_function__(function, (), args, kwargs)
        if torch._C._len_torch_function_stack() and kwargs.get("device") is None:
            kwargs |= _get_default_device_keyword(function)
        if function is torch._C._nn._parse_to and args and has_cuda_tag(args[0]):
            return CUDA_DEVICE, *function(*args, **kwargs)[1:]
        if function is torch.nn.functional.one_hot and find_capture() and has_cuda_tag(args[0]):
            function = encode_one_hot
        if function is custom_function_call:  # Its rules call the user's methods, which need this mode.
            function = functools.partial(self.call_inside, _dispatch_custom_function)
        if function is torch._C._nn._parse_to or function is torch.device:
            return function(*args, **kwargs)
        if isinstance(function, torch._ops.HigherOrderOperator):  # What it calls may name the device.
            callee_type = torch._ops.OpOverload if function.name() in _RNG_OPERATOR_NAMES else torch.fx.GraphModule
            args = tree_map_only(callee_type, lambda callee: functools.partial(self.call_inside, callee), args)
        if type(function) is torch._ops.OpOverload and function.name() in _SEED_OPERATOR_NAMES and not kwargs:
            args, kwargs = args[:-1], {"device": args[-1]}
        # The memo of a deep copy contains the copy, which would count as a host operand.
        operands = args[:1] if function is torch.Tensor.__deepcopy__ else (*args, *kwargs.values())
        if (device := kwargs.get("device")) is not None:
            on_cuda = is_cuda_device(device)
            kwargs["device"] = _CPU if on_cuda else device
            if function in _ALIASING_FACTORIES and args and on_cuda != has_cuda_tag(args[0]):
                with emulate_device_operation():
                    copy = function(*args, **kwargs).clone()
                wait_for_stream()
                return add_cuda_tag(copy) if on_cuda else copy
        else:
            on_cuda = any(
                any(map(has_cuda_tag, arg)) if isinstance(arg, (tuple, list)) else has_cuda_tag(arg) for arg in operands
            )
        if is_blocking_read := on_cuda and _is_blocking_read(function, args, kwargs):
            require_no_capture(function.__name__)
        if on_cuda and function is torch.Tensor.tolist:
            notify_host_read(args[0], "torch._to_copy")
        kernel_mode: CudaEmulationMode | None = self
        if operator := _resolve_custom_operator(function, args, kwargs):
            on_cuda = on_cuda or any(isinstance(arg, torch.device) and is_cuda_device(arg) for arg in args)
            if on_cuda:  # All its Python kernels, even autograd's, need this mode. A boxed call is shown to no mode.
                function = functools.partial(self.call_inside, torch._C._dispatch_call_boxed, operator._handle)
                kernel_mode = None
        with emulate_device_operation(kernel_mode) if on_cuda else contextlib.nullcontext():
            try:
                result = _call_with_location(on_cuda, function, args, kwargs)
            except RuntimeError as error:
                if not (on_cuda and _lacks_16_bit_kernel(error, function, kwargs)):
                    raise
                result = _call_with_location(on_cuda, functools.partial(call_in_float32, function), args, kwargs)
        if is_blocking_read or (on_cuda and _is_blocking_copy(function, args, kwargs)):
            wait_for_stream()
        return add_cuda_tag(result, operands) if on_cuda else result

    def call_inside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.enter_once():
            return function(*args, **kwargs)

    @contextlib.contextmanager
    def enter_once(self) -> Iterator[None]:
        """Enter this mode, unless it is already on this thread's stack."""
        with contextlib.nullcontext() if self in torch.overrides._get_current_function_mode_stack() else self:
            yield
