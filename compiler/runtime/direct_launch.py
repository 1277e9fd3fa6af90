"""Low-overhead launches of precompiled kernels whose calls differ only in the addresses of their tensors."""

import ctypes
import functools
import struct
import threading
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.runtime import driver

from tritonkit.compiler.compat.arguments import iterate_leaf_arguments
from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.runtime.cuda_driver import DriverLauncher, ensure_cuda_context
from tritonkit.compiler.runtime.device import get_virtual_driver
from tritonkit.compiler.runtime.hooks.launch import has_only_default_handler
from tritonkit.compiler.runtime.native_launcher import has_launch_hooks, is_instrumented

_MAX_CACHED_TENSOR_MAPS = 256
_TENSOR_MAP_BYTES, _WORD_BYTES = 128, 8
_SCRATCH_POINTERS = [0, 0]  # Triton's last two parameters.


@dataclass(frozen=True)
class TensorPlaceholder:
    """A reference to the tensor at `index` among those that each call passes."""

    index: int


class Descriptor(NamedTuple):
    """The fields of a tensor descriptor that launchers and tools read."""

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"
    round_f32_to_tf32: bool = False


class ClusterBinary(NamedTuple):
    """A cubin that is specialized for a cluster shape, and the encoding metadata of its tensor descriptors."""

    cubin: bytes
    descriptor_metadata: list[dict[str, Any]]


class LaunchStep(NamedTuple):
    """One launch. `args` holds integers, constants, `TensorPlaceholder`s, and `Descriptor`s based on placeholders."""

    compiled: Any
    program_count: int
    args: tuple[Any, ...]
    cluster_size: int = 1
    """Programs per cluster. `compiled` must not depend on it, and the grid is rounded up to a multiple of it."""
    is_serialized: bool = False
    """Whether to wait for the preceding kernel to complete, even if `compiled` has `launch_pdl` set."""
    build_cluster_binary: Callable[[], ClusterBinary] | None = None
    """Returns the binary that a direct launch runs instead of `compiled`. Tools always receive `compiled`."""


def _create_tensor_map_encoder(descriptor: Descriptor, metadata: dict[str, Any]) -> Callable[[int], tuple[int, Any]]:
    """Return a function from a tensor's address to its tensor map's host address and the object that owns the map.

    The function is cached, because a tensor map depends only on the geometry of `descriptor` and on the address.
    """
    unused_arguments = [None] * (require_supported_version() >= (3, 8))

    @functools.lru_cache(_MAX_CACHED_TENSOR_MAPS)
    def encode(address: int) -> tuple[int, Any]:
        if not get_virtual_driver():
            ensure_cuda_context()
        base = types.SimpleNamespace(data_ptr=lambda: address)
        owner = make_tensordesc_arg(descriptor._replace(base=base), metadata, *unused_arguments)[0]
        # The `CUtensorMap` is the last field of Triton's object.
        return id(owner) + type(owner).__basicsize__ - _TENSOR_MAP_BYTES, owner

    return encode


@functools.cache
def _load_function(name: str, cubin: bytes, shared_bytes: int, device: int) -> int:
    return int(driver.active.utils.load_binary(name, cubin, shared_bytes, device)[1])


class _DirectLauncher:
    """One `DriverLauncher` for each step. All of them read tensor addresses from one table."""

    def __init__(self, steps: Sequence[LaunchStep], tensor_count: int) -> None:
        self._addresses, self._address_struct = (ctypes.c_uint64 * tensor_count)(), struct.Struct(f"{tensor_count}Q")
        self._constants: list[Any] = []
        self._tensor_maps: list[tuple[DriverLauncher, int, Callable[[int], tuple[int, Any]], int]] = []
        self._device, self._get_stream = driver.active.get_current_device(), driver.active.get_current_stream
        self._launchers, self._lock = list(map(self._create_launcher, steps)), threading.Lock()

    def _get_parameter_address(self, value: TensorPlaceholder | int) -> int:
        """Return the host address of a 64-bit word that holds `value`. A 32-bit parameter is read from its low half."""
        if isinstance(value, TensorPlaceholder):
            return ctypes.addressof(self._addresses) + value.index * _WORD_BYTES
        self._constants.append(ctypes.c_int64(value))
        return ctypes.addressof(self._constants[-1])

    def _create_launcher(self, step: LaunchStep) -> DriverLauncher:
        compiled, metadata, values, descriptors = step.compiled, step.compiled.metadata, list[Any](), {}
        for _, _, value in iterate_leaf_arguments(compiled.src.signature, compiled.src.signature.values(), step.args):
            if isinstance(value, Descriptor):
                descriptors[len(values)] = value
            values += [0, *value.shape, *value.strides] if isinstance(value, Descriptor) else [value]
        compiled._init_handles()
        function, encodings = compiled.function, metadata.tensordesc_meta or ()
        if step.build_cluster_binary:
            cubin, encodings = step.build_cluster_binary()
            function = _load_function(compiled.name, cubin, metadata.shared, self._device)
        launcher = DriverLauncher(
            function,
            list(map(self._get_parameter_address, values + _SCRATCH_POINTERS)),
            program_count=step.program_count + -step.program_count % step.cluster_size,
            thread_count=metadata.num_warps * metadata.warp_size,
            shared_bytes=metadata.shared,
            cluster_size=step.cluster_size,
            is_dependent_launch=metadata.launch_pdl and not step.is_serialized,
        )
        for (parameter_index, descriptor), encoding in zip(descriptors.items(), encodings, strict=True):
            self._tensor_maps.append(
                (launcher, parameter_index, _create_tensor_map_encoder(descriptor, encoding), descriptor.base.index)
            )
        return launcher

    def launch(self, *addresses: int) -> None:
        stream = self._get_stream(self._device)
        with self._lock:
            self._address_struct.pack_into(self._addresses, 0, *addresses)
            for launcher, parameter_index, encode, tensor_index in self._tensor_maps:
                launcher.parameters[parameter_index] = encode(addresses[tensor_index])[0]
            for launcher in self._launchers:
                launcher.launch(stream)


def _bind_tensors(values: tuple[Any, ...], tensors: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
    """Replace the placeholders in nested, possibly named tuples. torch's `tree_map_only` takes nine times as long."""
    items = list(values)
    for index, value in enumerate(values):
        if type(value) is TensorPlaceholder:
            items[index] = tensors[value.index]
        elif isinstance(value, tuple) and type(value) is not torch.Size:
            items[index] = _bind_tensors(value, tensors)
    return tuple.__new__(type(values), items)


class LaunchSequence:
    """Launch steps that run in order and share `tensor_count` tensors."""

    def __init__(self, steps: Sequence[LaunchStep], tensor_count: int) -> None:
        self._steps, self._tensor_count, self._first_kernel = steps, tensor_count, steps[0].compiled
        self._is_instrumented = any(is_instrumented(step.compiled.metadata) for step in steps)

    def needs_triton_launcher(self) -> bool:
        """Return whether a tool, a launch hook or a Triton instrumentation mode rules out a direct launch."""
        # `optimize` needs no launch of these kernels, and would lose their cluster binaries and direct launch.
        is_intercepted = self._first_kernel.run is not self._first_kernel._run and not has_only_default_handler()
        return has_launch_hooks() or self._is_instrumented or is_intercepted

    def launch_through_triton(self, *tensors: torch.Tensor | None) -> None:
        for step in self._steps:
            step.compiled[step.program_count, 1, 1](*_bind_tensors(step.args, tensors))

    @functools.cached_property
    def direct_launcher(self) -> Callable[..., None]:
        """A function that takes the address of each tensor and launches all steps through the CUDA driver."""
        return _DirectLauncher(self._steps, self._tensor_count).launch
