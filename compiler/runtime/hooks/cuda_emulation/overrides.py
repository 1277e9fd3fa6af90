"""Runs a library's Python overrides of torch's CUDA kernels on the emulated device.

Emulated tensors are dispatched as CPU tensors. So each override is also registered for the CPU, behind a function that
passes operations on host tensors to the previous kernel.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tritonkit.compiler.runtime.hooks.cuda_emulation.tensors import (
    CUDA_DEVICE,
    CudaEmulationMode,
    add_cuda_tag,
    is_cuda_device,
    is_in_device_call,
    is_user_frame,
)
from tritonkit.compiler.runtime.hooks.torch_dispatch import COMPOSITE_KEY
from tritonkit.compiler.runtime.reentrancy import reentrancy_guard

_OPERATORS_WITH_HOST_OPERANDS = ("copy_", "index", "index_put", "index_put_", "_index_put_impl_")


def _find_operator(name: Any) -> Any:
    if not isinstance(name, str):
        return name
    packet_name, _, overload_name = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet_name, None), overload_name or "default", None)


def _get_host_kernel(operator: Any) -> Callable[..., Any]:
    """Return the current CPU kernel of `operator`. It takes the dispatch keys first."""
    if operator.has_kernel_for_dispatch_key(COMPOSITE_KEY):
        return lambda _, *args, **kwargs: operator._op_dk(COMPOSITE_KEY, *args, **kwargs)
    try:
        return torch.library.get_kernel(operator, "CPU").call_boxed
    except RuntimeError:

        def reject_call(*_: Any, **__: Any) -> None:
            raise NotImplementedError(f"{operator} has no kernel for host tensors")

        return reject_call


def register_override(
    mode: CudaEmulationMode,
    original: Callable[..., None],
    library: torch.library.Library,
    op_name: Any,
    fn: Callable[..., Any],
    dispatch_key: str = "",
    **options: Any,
) -> None:
    """The hook of `Library.impl`. Torch's own overrides are left alone, since they fall back to its CUDA kernels."""
    original(library, op_name, fn, dispatch_key, **options)
    is_override = library.ns == "aten" and (dispatch_key or library.dispatch_key) == "CUDA"
    if not (is_override and is_user_frame(sys._getframe(2)) and (operator := _find_operator(op_name))):
        return
    call_host_kernel, with_keyset = _get_host_kernel(operator), options.get("with_keyset")

    def call_kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if reentrancy_guard.depth or not is_in_device_call():
            return call_host_kernel(keys, *args, **kwargs)
        if operator.overloadpacket.__name__ not in _OPERATORS_WITH_HOST_OPERANDS:  # Torch's temporaries have no tag.
            add_cuda_tag([leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim])
        if kwargs.get("device") is not None:
            kwargs["device"] = CUDA_DEVICE
        return mode.call_inside(functools.partial(fn, keys) if with_keyset else fn, *args, **kwargs)

    is_composite = operator.has_kernel_for_dispatch_key(COMPOSITE_KEY)
    for key in ("CPU", "AutogradCPU") if is_composite else ("CPU",):  # Autograd must see a decomposition's operators.
        original(library, op_name, call_kernel, key, with_keyset=True, allow_override=True)


def redispatch_operator(
    mode: CudaEmulationMode, original: Callable[..., Any], operator: Any, keys: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """The hook of `OpOverload.redispatch`, by which an override falls back to torch. Torch shows it to no mode."""
    if not is_cuda_device(kwargs.get("device")):
        return original(operator, keys, *args, **kwargs)
    return mode.__torch_function__(functools.partial(original, operator, keys), (), args, kwargs)
