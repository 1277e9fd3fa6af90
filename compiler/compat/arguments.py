"""Mapping from the Python arguments of a launch to the parameters of the kernel's TTGIR."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from triton.runtime.jit import TensorWrapper

from tritonkit.compiler.ir.types import Kind, Type


class Signature:
    """The argument-to-parameter mapping of one compiled kernel.

    Tuples are flattened, `constexpr` arguments are dropped, and a tensor descriptor expands to several parameters.
    """

    def __init__(self, declared_signature: dict[Any, Any], parameter_types: Sequence[Type]) -> None:
        self._declared_types = list(declared_signature.values())
        self._runtime_indices = [index for index, type in enumerate(self._declared_types) if type != "constexpr"]
        self._is_nested = any(isinstance(type, tuple) or type.startswith("tensordesc") for type in self._declared_types)
        self._parameter_types = parameter_types
        converters: dict[Kind, Callable[[Any], Any]] = {Kind.INT: int, Kind.FLOAT: float}
        self._scalar_converters = [
            (index, converters[type.kind]) for index, type in enumerate(parameter_types) if type.kind in converters
        ]
        self._declared_names = [name if isinstance(name, str) else f"argument {name}" for name in declared_signature]

    def flatten_arguments(self, args: Sequence[Any]) -> list[Any]:
        """Return one value for each TTGIR parameter. A TMA descriptor remains the object that the caller passed.

        Scalars are converted to `int` or `float`, because the launcher also accepts NumPy scalars and 0-d tensors.
        """
        values = (
            [value for _, value in self._expand_arguments(args)]
            if self._is_nested
            else [args[index] for index in self._runtime_indices]
        )
        for index, convert in self._scalar_converters:
            values[index] = convert(values[index])
        return values

    @property
    def argument_indices(self) -> list[int] | None:
        """The index in `args` of each parameter, or None if the kernel takes a tuple or a descriptor."""
        return None if self._is_nested else self._runtime_indices

    def get_parameter_names(self, args: Sequence[Any]) -> list[str]:
        return [name for name, _ in self._expand_arguments(args)]

    def _expand_arguments(self, args: Sequence[Any]) -> list[tuple[str, Any]]:
        """Return the argument name and the value of each TTGIR parameter."""
        flattened: list[tuple[str, Any]] = []
        for name, type, value in iterate_leaf_arguments(self._declared_names, self._declared_types, args):
            parts = self._expand_descriptor(value, len(flattened)) if type.startswith("tensordesc") else [value]
            flattened += [(name, part) for part in parts]
        return flattened

    def _expand_descriptor(self, descriptor: Any, parameter_index: int) -> list[Any]:
        geometry = [*descriptor.shape, *descriptor.strides]
        if self._parameter_types[parameter_index].kind is not Kind.POINTER:  # An im2col descriptor has another kind.
            return [descriptor, *geometry]
        # Without TMA, the compiler rewrites a descriptor into a base pointer and scalar fields.
        rounding_flag = [descriptor.round_f32_to_tf32] if hasattr(descriptor, "round_f32_to_tf32") else []
        return [descriptor.base, *geometry, descriptor.padding == "nan", *rounding_flag, *geometry]


def iterate_leaf_arguments(
    names: Iterable[str], types: Iterable[Any], values: Sequence[Any]
) -> Iterator[tuple[str, str, Any]]:
    """Yield the name, type and value of each non-`constexpr` argument, recursing into tuples."""
    for name, type, value in zip(names, types, values, strict=False):
        if isinstance(type, tuple):
            yield from iterate_leaf_arguments([f"{name}[{index}]" for index in range(len(type))], type, value)
        elif type != "constexpr":
            yield name, type, value


def get_base_tensor(argument: Any) -> torch.Tensor | None:
    """Return the tensor that a pointer or descriptor `argument` refers to, or None for a raw address."""
    while not isinstance(argument, torch.Tensor):
        if not (
            isinstance(argument, TensorWrapper) or (hasattr(argument, "block_shape") and hasattr(argument, "base"))
        ):
            return None
        argument = argument.base
    return argument


def get_argument_address(argument: Any) -> int:
    return argument.data_ptr() if hasattr(argument, "data_ptr") else int(argument or 0)
