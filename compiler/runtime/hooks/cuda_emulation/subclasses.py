"""Gives the emulated device to a library's wrapper subclasses of `torch.Tensor`, such as quantized weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tritonkit.compiler.runtime.hooks.cuda_emulation.tensors import (
    CudaEmulationMode,
    add_cuda_tag,
    is_cuda_device,
    is_fake_mode_active,
    wrapper_classes,
)
from tritonkit.compiler.runtime.hooks.torch_dispatch import is_emulating_device
from tritonkit.compiler.runtime.patching import hook_function, replace_attribute
from tritonkit.compiler.runtime.reentrancy import disable_dynamo


def _patch_dispatch(mode: CudaEmulationMode, owner: type) -> contextlib.AbstractContextManager[None]:
    """Enter `mode` in the `__torch_dispatch__` of `owner`. Torch exits a mode while that mode handles a call."""
    original = vars(owner)["__torch_dispatch__"]

    @disable_dynamo
    def dispatch(cls: type, function: Any, subclasses: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_emulating_device() and torch._C._current_graph_task_id() >= 0:
            add_cuda_tag(args)  # Autograd allocates gradients outside the mode.
        return mode.call_inside(original.__get__(None, cls), function, subclasses, args, kwargs or {})

    return replace_attribute(owner, "__torch_dispatch__", classmethod(dispatch))


@contextlib.contextmanager
def emulate_wrapper_subclasses(mode: CudaEmulationMode) -> Iterator[None]:
    """Hook the creation of wrapper tensors, which torch shows to no mode."""
    stack = contextlib.ExitStack()

    @disable_dynamo
    def create_wrapper(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
        owner = next(base for base in cls.__mro__ if "__torch_dispatch__" in vars(base))
        if owner not in wrapper_classes and owner.__module__.partition(".")[0] != "torch":
            wrapper_classes.add(owner)
            stack.callback(wrapper_classes.remove, owner)
            stack.enter_context(_patch_dispatch(mode, owner))
        if is_fake_mode_active() or not is_cuda_device(kwargs.get("device")):
            return original(cls, *args, **kwargs)
        return add_cuda_tag(original(cls, *args, **kwargs | {"device": "cpu"}))

    with stack, hook_function(torch.Tensor, "_make_wrapper_subclass", create_wrapper):
        yield
