"""The values of a launch: all the integers on which its analysis depends."""

from collections.abc import Sequence
from typing import Any

import torch

from tritonkit.compiler.compat.arguments import get_base_tensor
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Grid, Kernel, Launch
from tritonkit.compiler.compat.launch_context import ALLOCATION_SITE
from tritonkit.compiler.gsan.kernel_info import KernelInfo, get_kernel_info
from tritonkit.compiler.ir.types import Kind
from tritonkit.compiler.runtime.tensor_extents import get_tensor_geometry

type LaunchValues = tuple[Grid, tuple[Any, ...]]
"""The grid, and for each parameter its integer, the `Geometry` of its tensor, or None."""

type Storages = dict[int, torch.UntypedStorage]  # Keyed by argument position.

type StorageAttributes = dict[str, Any]
"""The union of the attributes of a launch's storages. A tracker skips a launch that has none of its own attributes."""

_Tensor, _is_function_mode_enabled = torch.Tensor, torch._C._is_torch_function_mode_enabled


class LaunchReader:
    """Reads all that a check needs from the arguments of a kernel's launch, in one pass."""

    def __init__(self, kernel: Kernel) -> None:
        kinds = list(enumerate(parameter.type.kind for parameter in kernel.module.kernel.get_body().args))
        self._kernel_info = get_kernel_info(kernel, frozenset())
        self._pointer_positions = [position for position, kind in kinds if kind not in (Kind.INT, Kind.FLOAT)]
        self._float_positions = [position for position, kind in kinds if kind is Kind.FLOAT]
        self._is_flat = kernel.signature.argument_indices is not None

    def read_launch(
        self, launch: Launch, arguments: Sequence[Any]
    ) -> tuple[KernelInfo, LaunchValues, Storages, StorageAttributes]:
        """Return the analysis of the kernel for the flattened `arguments`, their values, and their storages.

        This also sets `launch.context.parameters`, so that the context need not read the tensors again.
        """
        if _is_function_mode_enabled():  # A mode, such as a default device, would see each attribute read.
            with torch._C.DisableTorchFunction():
                return self.read_launch(launch, arguments)
        kernel_info, values, parameters = self._kernel_info, [*arguments], [*arguments]
        storages: Storages = {}
        all_attributes: StorageAttributes = {}
        for position in self._float_positions:
            values[position] = None
        for position in self._pointer_positions:
            tensor = arguments[position]
            if type(tensor) is _Tensor or (tensor := get_base_tensor(tensor)) is not None:
                storages[position] = storage = tensor.untyped_storage()
                values[position] = geometry = get_tensor_geometry(tensor, storage)
                all_attributes |= (attributes := storage.__dict__)
                parameters[position] = tensor.dtype, geometry[1], geometry[2], attributes.get(ALLOCATION_SITE)
            elif not isinstance(values[position], int):
                values[position] = parameters[position] = None
        if len(storages) < len(self._pointer_positions):
            kernel_info = get_kernel_info(launch.kernel, frozenset(self._pointer_positions).difference(storages))
        if self._is_flat and launch.context:
            launch.context.parameters = parameters
        return kernel_info, (launch.grid, tuple(values)), storages, all_attributes


get_launch_reader = cache_per_kernel(LaunchReader)


def read_launch_values(launch: Launch, arguments: Sequence[Any]) -> tuple[KernelInfo, LaunchValues, Storages]:
    return get_launch_reader(launch.kernel).read_launch(launch, arguments)[:3]
