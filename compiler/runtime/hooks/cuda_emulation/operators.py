"""Operators of the emulated device whose CPU kernels are missing, slow or less accurate than a GPU's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tritonkit.compiler.runtime.hooks.torch_dispatch import emulated_kernels
from tritonkit.compiler.runtime.patching import SharedContext

_SCALE_BLOCK_SIZE = 128
_PRODUCT_NAMES = ("mm", "bmm", "addmm", "baddbmm")
_ACCUMULATING_NAMES = ("_log_softmax", "embedding_dense_backward", "native_layer_norm_backward", "nll_loss_forward")


def call_in_float32(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with its 16-bit operands widened, and round its results to the precision of the first."""
    narrow_dtypes: list[torch.dtype] = []

    def widen_operand(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in (torch.float16, torch.bfloat16, torch.complex32):
            return tensor
        narrow_dtypes.append(tensor.dtype.to_real())
        return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)

    def round_result(tensor: torch.Tensor) -> torch.Tensor:
        if not narrow_dtypes or tensor.dtype not in (torch.float32, torch.complex64):
            return tensor
        return tensor.to(narrow_dtypes[0].to_complex() if tensor.is_complex() else narrow_dtypes[0])

    args, kwargs = tree_map_only(torch.Tensor, widen_operand, (args, kwargs))
    return tree_map_only(torch.Tensor, round_result, function(*args, **kwargs))


def _write_result(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    return result if out is None else out.resize_(result.shape).copy_(result)


def _compute_in_float32(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Widen 16-bit operands, as a GPU does to accumulate them.

    Torch's CPU kernels round sums to 16 bits, and multiply about 40 times slower on a CPU without such instructions.
    """
    tensors = [argument for argument in args if isinstance(argument, torch.Tensor) and argument.is_floating_point()]
    formats = {(tensor.dtype, tensor.layout) for tensor in tensors}
    if formats not in ({(torch.float16, torch.strided)}, {(torch.bfloat16, torch.strided)}):
        return function(*args, **kwargs)
    if function._overloadname not in ("default", "out"):
        return function(*args, **kwargs)
    out = kwargs.pop("out", None)
    result = call_in_float32(function.overloadpacket.default, *args, **kwargs)
    return _write_result(result, out)


emulated_kernels.update({f"torch.{name}": _compute_in_float32 for name in (*_PRODUCT_NAMES, *_ACCUMULATING_NAMES)})


def _differentiate_log_softmax(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Sum each row of the gradient pairwise. The CPU's kernel sums sequentially, which is 50 times less accurate."""
    gradient, output, dim, input_dtype = args
    if kwargs or input_dtype is torch.float64:
        return function(*args, **kwargs)
    gradient = gradient.float()
    return output.float().exp().mul_(-gradient.sum(dim, keepdim=True)).add_(gradient).to(input_dtype).contiguous()


emulated_kernels["torch._log_softmax_backward_data"] = _differentiate_log_softmax


def _apply_scales(matrix: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Return `matrix` in float32, multiplied by one scale for the tensor, for each row or column, or for each block."""
    if scales.numel() > 1:
        for axis, (size, scale_count) in enumerate(zip(matrix.shape, scales.shape, strict=True)):
            if 1 < scale_count < size:
                scales = scales.repeat_interleave(_SCALE_BLOCK_SIZE, axis).narrow(axis, 0, size)
    return matrix.float() * scales


def _multiply_scaled(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Emulate `torch._scaled_mm` with float32 scales. The CPU's kernel is slow, and may accept only one per tensor."""
    (a, b, a_scales, b_scales), (bias, result_scale, dtype) = args[:4], (*args, None, None, None)[4:7]
    if kwargs or result_scale is not None or a_scales.dtype is not torch.float32 or dtype is None or dtype.itemsize < 2:
        return function(*args, **kwargs)
    product = _apply_scales(a, a_scales) @ _apply_scales(b, b_scales)
    return (product if bias is None else product + bias).to(dtype)


emulated_kernels["torch._scaled_mm"] = _multiply_scaled


def _compute_histogram(function: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Emulate `torch.histc` of integers, with which routers count each expert's tokens. The CPU has no such kernel."""
    if tensor.is_floating_point():
        return function(tensor, *args, **kwargs)
    out = kwargs.pop("out", None)
    counts = function.overloadpacket.default(tensor.double(), *args, **kwargs).to(tensor.dtype)
    return _write_result(counts, out)


emulated_kernels["torch.histc"] = _compute_histogram


def encode_one_hot(tensor: torch.Tensor, num_classes: int) -> torch.Tensor:
    """Compute `one_hot` in a graph's capture. The CPU's kernel reads `tensor` to validate it, and a GPU's does not."""
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


def _multiply(function: Callable[..., torch.Tensor], *args: Any, out: torch.Tensor | None = None, **kwargs: Any) -> Any:
    """Call `function` on the tensors in `args`, converted to the dtype that follows them."""
    *tensors, dtype = args
    with torch._C._DisableAutocast():
        product = function(*(tensor.to(dtype) for tensor in tensors), **kwargs)
    return _write_result(product, out)


@SharedContext
@contextlib.contextmanager
def cuda_only_operators() -> Iterator[None]:
    """Register CPU kernels for the products with an `out_dtype`, which torch implements only for CUDA."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in _PRODUCT_NAMES:
            for overload in (f"{name}.dtype", f"{name}.dtype_out"):
                if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{overload}", "CPU"):
                    library.impl(overload, functools.partial(_multiply, getattr(torch, name)), "CPU")
        yield
