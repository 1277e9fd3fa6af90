"""Runs one launch with a trace buffer."""

from typing import NamedTuple

import torch

from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Grid, Launch
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.proton.device.buffer_layout import WORD_BYTES, BufferFormat, BufferShape, TraceParameters
from tritonkit.compiler.proton.options import Options
from tritonkit.compiler.proton.preparation import PreparedKernel
from tritonkit.compiler.runtime.variants import Variant, compute_shared_budget, limit_registers

_get_shared_budget = cache_per_kernel(compute_shared_budget)


class Recording(NamedTuple):
    shape: BufferShape
    rows: torch.Tensor


@cache_per_kernel
def _get_or_compile_variant(prepared_kernel: PreparedKernel, format: BufferFormat) -> Variant | str:
    """Return the instrumented variant, or the reason why it cannot be compiled. Failures are cached too."""
    kernel, module = prepared_kernel.kernel, prepared_kernel.build_instrumented_module(format)
    limit_registers(kernel, module, min_registers=0)
    try:
        return Variant(kernel, module, _get_shared_budget(kernel) if format.in_shared else 0)
    except UnsupportedKernel as error:
        return str(error)


class _LaunchPlan(NamedTuple):
    shape: BufferShape
    variant: Variant
    parameters: tuple[int, ...]  # The fields of `TraceParameters` after the address.
    shared_bytes: int
    needs_zeroing: bool  # Warps that are not sampled, or that only pad a partition, do not write their rows.


@cache_per_kernel
def _plan_launch(prepared_kernel: PreparedKernel, grid: Grid, record_count: int, options: Options) -> _LaunchPlan:
    shared_budget = _get_shared_budget(prepared_kernel.kernel)
    shape = prepared_kernel.choose_buffer_shape(record_count, grid, options, shared_budget)
    if isinstance(variant := _get_or_compile_variant(prepared_kernel, shape.format), str):
        raise UnsupportedKernel(variant)
    shared_offset = -(-variant.shared_bytes // WORD_BYTES) * WORD_BYTES
    shared_bytes = shared_offset + shape.shared_bytes if shape.format.in_shared else 0
    if variant.warp_count != shape.warps or shared_bytes > shared_budget:
        raise UnsupportedKernel("its scopes change how Triton compiles it: profile it with automatic scopes")
    parameters = TraceParameters(0, shape.capacity, shape.warps, shared_offset, shape.every_program, options.warp_mask)
    needs_zeroing = shape.format.skips_warps or prepared_kernel.is_warp_specialized
    return _LaunchPlan(shape, variant, parameters[1:], shared_bytes, needs_zeroing)


def record_launch(launch: Launch, prepared_kernel: PreparedKernel, options: Options) -> Recording:
    """Run `launch` instrumented, and return its buffer. PyTorch's current stream must be `launch.stream`."""
    arguments = launch.kernel.signature.flatten_arguments(launch.args)
    plan = _plan_launch(prepared_kernel, launch.grid, prepared_kernel.get_record_count(arguments, launch.grid), options)
    try:
        buffer = plan.shape.allocate_buffer(torch._C._cuda_getDevice(), zeroed=plan.needs_zeroing)
    except torch.OutOfMemoryError:
        raise UnsupportedKernel("out of GPU memory for its trace buffer: free memory, or raise every_program") from None
    plan.variant.launch(launch, (buffer.data_ptr(), *plan.parameters), plan.shared_bytes)
    return Recording(plan.shape, buffer[1:])
