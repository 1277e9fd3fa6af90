"""Detects launches that Triton or the driver would reject, identically with and without a GPU."""

import math

import torch

from tritonkit.compiler.compat.arguments import get_base_tensor, iterate_leaf_arguments
from tritonkit.compiler.compat.disassembly import is_amd
from tritonkit.compiler.compat.kernel import Grid, Kernel, Launch
from tritonkit.compiler.findings.records import Access, Finding, Kind, Severity
from tritonkit.compiler.runtime.hooks.cuda_emulation.tensors import are_tags_complete, has_cuda_tag, has_pinned_tag
from tritonkit.compiler.runtime.hooks.torch_dispatch import get_caller_location
from tritonkit.compiler.runtime.occupancy import get_resident_limit

_MAX_BLOCKS = ((1 << 31) - 1, 65_535, 65_535)  # By grid axis, in CUDA.
_MAX_AMD_THREADS = (1 << 32) - 1  # On each axis: a dispatch packet gives the grid in work-items.


def _describe_exceeded_limit(kernel: Kernel, grid: Grid, on_gpu: bool) -> str | None:
    metadata, grid_x, program_count = kernel.compiled.metadata, grid[0], math.prod(grid)
    if program_count <= 0:  # Triton skips the launch.
        return None
    limits = (_MAX_BLOCKS[0] // metadata.num_ctas, *_MAX_BLOCKS[1:])
    if is_amd(kernel.compiled):
        module_op = kernel.module.top
        thread_count = module_op.get_integer("ttg.num-warps") * module_op.get_integer("ttg.threads-per-warp")
        limits = (_MAX_AMD_THREADS // thread_count, _MAX_AMD_THREADS, _MAX_AMD_THREADS)
    for axis, (size, limit) in enumerate(zip(grid, limits, strict=True)):
        if not 0 < size <= limit:
            remedy = ": put that dimension on axis 0" if axis and size > max(grid_x, 0) else ""
            return f"grid axis {axis} has {size:,} programs, and the limit is {limit:,}{remedy}"
    is_cooperative = getattr(metadata, "launch_cooperative_grid", False)
    if is_cooperative and program_count > (limit := get_resident_limit(kernel, on_gpu=on_gpu)):
        return f"a cooperative grid has {program_count:,} programs, and only {limit:,} can be resident"
    return None


def _build_finding(kernel: Kernel, message: str, argument: str | None = None) -> Finding:
    file, line = kernel.get_source_line(kernel.module.kernel) or (None, None)
    accesses = Access(*get_caller_location(), "launch", argument=argument), Access(file, line, "kernel")
    return Finding(Kind.INVALID_LAUNCH, Severity.ERROR, kernel.name, message, accesses)


def check_launch_limits(kernel: Kernel, grid: Grid, *, on_gpu: bool) -> Finding | None:
    """Return an `invalid-launch` finding if `grid` exceeds a hardware limit."""
    message = _describe_exceeded_limit(kernel, grid, on_gpu)
    return _build_finding(kernel, message) if message else None


def check_argument_devices(launch: Launch, *, on_gpu: bool) -> Finding | None:
    """Return an `invalid-launch` finding if `launch` passes a tensor in pageable host memory.

    The executor also runs launches that have only host tensors.
    """
    signature = launch.kernel.compiled.src.signature
    arguments = iterate_leaf_arguments(map(str, signature), signature.values(), launch.args)
    tensors = [(name, tensor) for name, _, value in arguments if (tensor := get_base_tensor(value)) is not None]
    with torch._C.DisableTorchFunction():
        host_tensors = [(name, tensor) for name, tensor in tensors if tensor.is_cpu and not has_cuda_tag(tensor)]
        if not on_gpu and (len(host_tensors) == len(tensors) or launch.kernel.is_from_inductor):
            return None
        pageable_names = (
            name
            for name, tensor in host_tensors
            if tensor.untyped_storage().nbytes() and not (has_pinned_tag(tensor) or tensor.is_pinned())
        )
        name = next(pageable_names, None)
    if name and not (on_gpu or torch.cuda.is_available() or are_tags_complete()):
        return None
    message = f"{name} is a CPU tensor, which the GPU cannot access: move it to the device, or pin it"
    return _build_finding(launch.kernel, message, name) if name else None
