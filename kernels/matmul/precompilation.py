"""`tritonkit.precompile_matmul`: compiles the kernels of a weight for every M, in parallel."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import torch

from tritonkit.compiler.compat.targets import Target
from tritonkit.kernels.matmul.config import Activation
from tritonkit.kernels.matmul.config_selection import (
    SAMPLE_ROW_COUNTS,
    enumerate_configs,
    limit_weight_kernels,
    resolve_stages,
    select_config,
)
from tritonkit.kernels.matmul.errors import InvalidOperands
from tritonkit.kernels.matmul.execution import get_prepared_call
from tritonkit.kernels.matmul.kernel_sets import MAX_KERNEL_COUNT, KernelId, identify_kernels
from tritonkit.kernels.matmul.matrices import MatmulDescriptor
from tritonkit.kernels.matmul.op import flatten_rows, unpack_weight
from tritonkit.kernels.matmul.plan import LaunchBuilder
from tritonkit.kernels.matmul.quantized_weight import QuantizedWeight, TransposedWeight
from tritonkit.kernels.operators import apply_autocast


def _find_builders(matmul: MatmulDescriptor, target: Target) -> dict[KernelId, LaunchBuilder]:
    """Return, for each kernel that `matmul` can launch at some M, a builder that compiles it."""
    if (kernels := limit_weight_kernels(matmul.problem, target)) is None:
        raise InvalidOperands("precompile_matmul needs the rows of a to be contiguous, and sizes below 2^31")
    builders: dict[KernelId, LaunchBuilder] = {}
    for sample in map(matmul.replace_row_count, SAMPLE_ROW_COUNTS):
        problem = sample.problem
        for config in [*enumerate_configs(problem, target, kernels, is_dynamic=True)] or [
            select_config(problem, target)
        ]:
            for kernel in identify_kernels(problem, config).difference(builders):
                builders[kernel] = LaunchBuilder(sample, resolve_stages(problem, config, target), target)
    return builders


def _compile_kernel(kernel: KernelId, builder: LaunchBuilder) -> None:
    if kernel.role == "matmul":
        step = builder.specialize_matmul_launch(builder.build_matmul_launch())
        if step.build_cluster_binary:
            step.build_cluster_binary()
    elif kernel.role == "packing":
        builder.build_packing_launch()
    elif kernel.role == "reduction":
        builder.build_reduction_launch()
    else:
        builder.build_repair_launch()


def precompile_matmul(
    a: torch.Tensor,
    b: torch.Tensor | TransposedWeight,
    *,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
) -> None:
    """Compile the kernels that `matmul` needs for these arguments, with any number of rows in `a`. Nothing is launched.

    `b` must be one matrix. Later calls with its shape use only these kernels. They are kept in Triton's disk cache,
    so the same call in another process is quick.
    """
    if isinstance(b, TransposedWeight | QuantizedWeight):
        a, b, scale_b = unpack_weight(a, b, scale_a, scale_b)
    for tensor in (a, b, *(x for x in (scale_a, scale_b, bias) if x is not None)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"precompile_matmul takes tensors, but got {type(tensor).__name__}")
    if b.ndim != 2 or not a.numel() or not b.numel():
        raise InvalidOperands(f"b must be a matrix and no operand empty, but got {list(a.shape)} and {list(b.shape)}")
    a, scale_a = flatten_rows(a, scale_a)
    if torch.is_autocast_enabled():
        a, b = apply_autocast(a), apply_autocast(b)
    device = a.device

    def select_device() -> contextlib.AbstractContextManager[None]:
        return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()

    def compile_on_device(kernel: KernelId) -> None:
        with select_device():
            _compile_kernel(kernel, builders[kernel])

    with select_device():
        call = get_prepared_call(a, b, bias, activation, out_dtype, scale_a=scale_a, scale_b=scale_b)
    assert call.descriptor
    builders = _find_builders(call.descriptor, call.target)
    # Triton's passes release the GIL, and ptxas is a subprocess.
    with ThreadPoolExecutor(MAX_KERNEL_COUNT) as pool:
        list(pool.map(compile_on_device, builders))
