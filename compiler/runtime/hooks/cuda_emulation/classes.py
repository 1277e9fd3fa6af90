"""Replacements of torch's classes whose instances may belong to a CUDA device."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from tritonkit.compiler.runtime.hooks.cuda_emulation.generators import EmulatedGenerator
from tritonkit.compiler.runtime.hooks.cuda_emulation.streams import EmulatedEvent, EmulatedStream
from tritonkit.compiler.runtime.hooks.cuda_emulation.tensors import (
    CUDA_DEVICE,
    has_cuda_tag,
    is_cuda_device,
    is_user_frame,
)

_LEGACY_TYPE_NAMES = "BFloat16 Bool Byte Char Double Float Half Int Long Short".split()


def _create_device_class(original: Any, emulated: type, default_device: str) -> type:
    """Return a subclass of `original` whose constructor returns an `emulated` for a CUDA device."""

    class Metaclass(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not replacement:
                return super().__call__(*args, **kwargs)
            is_emulated = is_cuda_device(args[0] if args else kwargs.get("device") or default_device)
            return (emulated if is_emulated and "stream_id" not in kwargs else original)(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            if cls is replacement and isinstance(instance, emulated) and is_user_frame(sys._getframe(1)):
                return True
            return issubclass(type(instance), cls)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return type.__subclasscheck__(original if cls is replacement else cls, subclass)

    replacement: type = Metaclass(original.__name__, (original,), {"__module__": torch.__name__})
    return replacement


class _LegacyTensorType(type):
    """The metaclass of `torch.cuda.FloatTensor` and the like."""

    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        if args and isinstance(args[0], torch.Tensor):
            return args[0].to(CUDA_DEVICE, cls.dtype)
        return getattr(torch, cls.__name__)(*args).to(CUDA_DEVICE)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.Tensor) and instance.dtype is cls.dtype and has_cuda_tag(instance)


def _emulate_storage_property(owner: type, name: str, emulated_value: Any) -> property:
    get_real_value: Callable[..., Any] = getattr(owner, name).__get__

    def get_value(storage: Any) -> Any:
        is_tagged = has_cuda_tag(getattr(storage, "_untyped_storage", storage))
        return emulated_value if is_tagged and is_user_frame(sys._getframe(1)) else get_real_value(storage)

    return property(get_value)


def _list_class_replacements() -> list[tuple[object, str, object]]:
    replacements: list[tuple[object, str, object]] = [
        (torch, "Generator", _create_device_class(torch.Generator, EmulatedGenerator, "cpu")),
        (torch, "Stream", _create_device_class(torch.Stream, EmulatedStream, "cuda")),
        (torch, "Event", _create_device_class(torch.Event, EmulatedEvent, "cuda")),
    ]
    for name in (f"{prefix}Tensor" for prefix in _LEGACY_TYPE_NAMES):
        attributes = {"__module__": torch.cuda.__name__, "dtype": getattr(torch, name).dtype, "is_cuda": True}
        replacements.append((torch.cuda, name, _LegacyTensorType(name, (), attributes)))
    for owner in (torch.UntypedStorage, torch.TypedStorage):
        for name, value in ("device", CUDA_DEVICE), ("is_cuda", True):
            replacements.append((owner, name, _emulate_storage_property(owner, name, value)))
    return replacements


CLASS_REPLACEMENTS = _list_class_replacements()
"""The owner, the name and the new value of each attribute."""
