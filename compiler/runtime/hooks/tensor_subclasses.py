"""Lets a program construct subclasses of `Tensor` under a dispatch mode, which `Tensor.__new__` rejects."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from tritonkit.compiler.runtime.patching import replace_attribute
from tritonkit.compiler.runtime.reentrancy import disable_dynamo

_original_new = torch._C.TensorBase.__new__


@disable_dynamo
def _create_tensor(cls: type[torch.Tensor], /, *args: Any, **kwargs: Any) -> torch.Tensor:
    if torch.compiler.is_dynamo_compiling() or cls is torch.Tensor or not torch._C._len_torch_dispatch_stack():
        return _original_new(cls, *args, **kwargs)
    tensor = _original_new(torch.Tensor, *args, **kwargs)
    return tensor.as_subclass(cls) if tensor._is_view() else torch.Tensor._make_subclass(cls, tensor)


class _ConstructorDescriptor(staticmethod):  # type: ignore[type-arg]
    """Gives the original `__new__` to the module in which Dynamo registers a traceable substitute for it."""

    @disable_dynamo
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., torch.Tensor]:
        is_registration = sys._getframe(1).f_globals.get("__name__") == "torch._dynamo.polyfills.tensor"
        return _original_new if is_registration else _create_tensor


def allow_subclass_construction() -> contextlib.AbstractContextManager[None]:
    return replace_attribute(torch.Tensor, "__new__", _ConstructorDescriptor(_create_tensor))
