"""Gives the emulated device to the Python code that autograd calls. Torch exits the mode during `Tensor.backward`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import BackwardHook

from tritonkit.compiler.runtime.hooks.cuda_emulation.tensors import (
    CUDA_DEVICE,
    CudaEmulationMode,
    add_cuda_tag,
    has_cuda_tag,
    is_fake_mode_active,
)
from tritonkit.compiler.runtime.hooks.torch_dispatch import is_emulating_device


def _call_with_gradients(mode: CudaEmulationMode, callback: Callable[..., Any], /, *args: Any) -> Any:
    """Call `callback` inside `mode`. Autograd allocates gradients outside it, so they have no tag yet."""
    if is_emulating_device():
        add_cuda_tag(args)
    return mode.call_inside(callback, *args)


def _infer_device_type(original: Callable[..., str], *args: Any) -> str:
    """Make a checkpoint restore the autocast state of the emulated device."""
    return CUDA_DEVICE.type if any(map(has_cuda_tag, tree_leaves(args))) else original(*args)


class _InitializedCudaModule:
    """`torch.cuda` as a checkpoint sees it. Only for an initialized device does it restore the generator's state."""

    _initialized = True

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)


def _get_device_module(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    module = original(*args, **kwargs)
    return _InitializedCudaModule() if module is torch.cuda and not is_fake_mode_active() else module


def _get_device_states(original: Callable[..., Any], *args: Any) -> Any:
    return ([0], [torch.cuda.get_rng_state()]) if any(map(has_cuda_tag, tree_leaves(args))) else original(*args)


def list_callback_hooks(mode: CudaEmulationMode) -> list[tuple[object, str, Callable[..., Any]]]:
    """Return the arguments of `hook_function` for each function that runs or registers a callback."""
    call_with_gradients = functools.partial(_call_with_gradients, mode)

    def register_tensor_hook(original: Callable[..., Any], tensor: torch.Tensor, hook: Callable[..., Any]) -> Any:
        def call_hook(value: torch.Tensor | None) -> Any:
            add_cuda_tag([value, value.grad if value is not None and value.is_leaf else None])
            return mode.call_inside(hook, value)

        is_wrapped = has_cuda_tag(tensor) and mode in torch.overrides._get_current_function_mode_stack()
        return original(tensor, call_hook if is_wrapped else hook)  # The mode calls this function a second time.

    def create_module_hook(original: Callable[..., None], instance: Any, module: Any, *hook_lists: Any) -> None:
        wrapped_lists = ([functools.partial(call_with_gradients, hook) for hook in hooks] for hooks in hook_lists)
        original(instance, module, *wrapped_lists)

    def push_saved_tensor_hooks(original: Callable[..., None], pack: Any, unpack: Any) -> None:
        """The unpack hook of a checkpoint repeats its forward pass. The compiler inlines a hook that is a graph."""
        is_graph = isinstance(unpack, torch.fx.GraphModule)
        original(pack, unpack if is_graph else functools.partial(mode.call_inside, unpack))

    return [
        *(
            (BackwardCFunction, name, call_with_gradients)
            for name in {"apply", "apply_boxed"} & {*vars(BackwardCFunction)}
        ),
        (torch.Tensor, "register_hook", register_tensor_hook),
        (torch.Tensor, "register_post_accumulate_grad_hook", register_tensor_hook),
        (BackwardHook, "__init__", create_module_hook),
        (torch._C._autograd, "_push_saved_tensors_default_hooks", push_saved_tensor_hooks),
        (torch.utils.checkpoint, "_infer_device_type", _infer_device_type),
        (torch.utils.checkpoint, "_get_device_module", _get_device_module),
        (torch.utils.checkpoint, "get_device_states", _get_device_states),
    ]
