"""A sequence of precompiled launches, with the tensors that they take from the caller and from a workspace."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from tritonkit.compiler.compat.targets import Target
from tritonkit.compiler.runtime.device import get_virtual_driver
from tritonkit.compiler.runtime.direct_launch import Descriptor, LaunchSequence, LaunchStep, TensorPlaceholder
from tritonkit.kernels.matmul.placeholders import (
    PLACEHOLDER_INT32,
    make_placeholder_descriptor,
    make_placeholder_pointer,
    wrap_in_constexpr,
)
from tritonkit.kernels.matmul.workspace import Workspace


class _DescriptorType(NamedTuple):
    dtype: torch.dtype
    block_shape: tuple[int, ...]


def make_compile_argument(argument_type: Any) -> Any:
    if isinstance(argument_type, torch.dtype):
        return make_placeholder_pointer(argument_type)
    if isinstance(argument_type, _DescriptorType):
        return make_placeholder_descriptor(*argument_type)
    if isinstance(argument_type, tuple):
        return type(argument_type)(*map(make_compile_argument, argument_type))
    return PLACEHOLDER_INT32 if argument_type is int else None


@functools.cache
def _compile_kernel(
    kernel: Any, argument_types: tuple[Any, ...], constants: tuple[Any, ...], _device: Hashable, **options: Any
) -> tuple[Any, tuple[Any, ...]]:
    """Return the compiled kernel, and its constants as a launch passes them.

    Every new token count builds a plan, and a lookup in Triton's own cache would take most of that time.
    """
    constants = tuple(wrap_in_constexpr(value) if dataclasses.is_dataclass(value) else value for value in constants)
    arguments = map(make_compile_argument, argument_types)
    return kernel.warmup(*arguments, *constants, grid=(1,), launch_pdl=True, **options), constants


class PlanBuilder:
    """Collects tensors and launches. Every argument must be added before the first scratch tensor."""

    def __init__(self, target: Target, is_cuda: bool) -> None:
        self.target, self.is_cuda = target, is_cuda
        self._device = get_virtual_driver() or torch.cuda.current_device()
        self.dtypes: list[torch.dtype] = []
        self.scratch: list[tuple[int, torch.dtype]] = []
        self.steps: list[LaunchStep] = []

    def add_argument(self, dtype: torch.dtype) -> TensorPlaceholder:
        """Declare the next tensor that a call passes. It must be 16-byte aligned."""
        self.dtypes.append(dtype)
        return TensorPlaceholder(len(self.dtypes) - 1)

    def add_scratch(self, dtype: torch.dtype, *shape: int) -> TensorPlaceholder:
        self.scratch.append((math.prod(shape), dtype))
        return self.add_argument(dtype)

    def _get_argument_type(self, value: Any) -> Any:
        """Return what a kernel is specialized for, of a tensor, a descriptor, a named tuple, an integer or None."""
        if isinstance(value, TensorPlaceholder):
            return self.dtypes[value.index]
        if isinstance(value, Descriptor):
            return _DescriptorType(self.dtypes[value.base.index], tuple(value.block_shape))
        return type(value)(*map(self._get_argument_type, value)) if isinstance(value, tuple) else type(value)

    def add_launch(
        self,
        kernel: Any,
        program_count: int,
        arguments: tuple[Any, ...],
        constants: tuple[Any, ...],
        *,
        cluster_size: int = 1,
        is_serialized: bool = False,
        **options: Any,
    ) -> None:
        """Compile `kernel` for `constants` and for any value of the integers in `arguments`, and append its launch."""
        argument_types = tuple(map(self._get_argument_type, arguments))
        compiled, constants = _compile_kernel(kernel, argument_types, constants, self._device, **options)
        self.steps.append(LaunchStep(compiled, program_count, (*arguments, *constants), cluster_size, is_serialized))


class LaunchPlan:
    """Runs the launches of a `PlanBuilder`."""

    def __init__(self, builder: PlanBuilder) -> None:
        self.steps, self._workspace = builder.steps, Workspace(builder.scratch, builder.is_cuda)
        self._launch_sequence = LaunchSequence(builder.steps, len(builder.dtypes))

    def __call__(self, *tensors: torch.Tensor) -> None:
        """Launch the kernels. Only the tensors' addresses are read."""
        if self._launch_sequence.needs_triton_launcher():
            self._launch_sequence.launch_through_triton(*tensors, *self._workspace.allocate_separately(tensors[0]))
            return
        workspace = self._workspace.allocate(tensors[0])
        start = workspace.data_ptr()
        self._launch_sequence.direct_launcher(
            *[tensor.data_ptr() for tensor in tensors], *[start + offset for offset in self._workspace.offsets]
        )
