"""`tritonkit.matmul`, and the `torch.library` operator that implements it."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.nn import functional

from tritonkit.kernels.experts.swiglu import apply_swiglu, multiply_gated
from tritonkit.kernels.matmul.config import Activation
from tritonkit.kernels.matmul.config_selection import DEFAULT_OPTIONS
from tritonkit.kernels.matmul.errors import InvalidOperands
from tritonkit.kernels.matmul.execution import multiply
from tritonkit.kernels.matmul.quantized_weight import QuantizedWeight, TransposedWeight
from tritonkit.kernels.matmul.validation import FP8_DTYPES, check_out, validate_arguments
from tritonkit.kernels.matmul.weight_layout import dequantize_words
from tritonkit.kernels.operators import apply_autocast, inspect_tensors, register_derivative

TORCH_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
_WEIGHT_TYPES = (TransposedWeight, QuantizedWeight)
_NO_OPTIONS = (None,) * 5  # The arguments of `_matmul_op` after `a` and `b`.


@torch.library.custom_op("tritonkit::matmul", mutates_args=())
def _matmul_op(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
) -> torch.Tensor:
    return multiply(a, b, bias, activation, out_dtype, scale_a=scale_a, scale_b=scale_b)


@_matmul_op.register_fake
def _(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
) -> torch.Tensor:
    shape, dtype = validate_arguments(a, b, bias, activation, out_dtype, scale_a, scale_b)
    return a.new_empty(shape, dtype=dtype)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, b, bias, activation, _, _, scale_b = inputs
    if activation:
        raise InvalidOperands(
            "a fused activation does not save its input for the backward pass: call `tritonkit.matmul`"
        )
    ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None, scale_b)
    ctx.shapes, ctx.dtypes = (a.shape, b.shape), (a.dtype, b.dtype, None if bias is None else bias.dtype)


def _compute_gradients(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (a_shape, b_shape), (a_dtype, b_dtype, bias_dtype) = ctx.shapes, ctx.dtypes
    dtype = torch.bfloat16 if a_dtype in FP8_DTYPES else a_dtype
    a, b, scale_b = ctx.saved_tensors
    if any(ctx.needs_input_grad[5:]) or (
        scale_b is not None and a_dtype in FP8_DTYPES and any(ctx.needs_input_grad[:2])
    ):
        raise InvalidOperands("matmul has no derivative with respect to scales or to scaled fp8 operands")
    if b is not None and scale_b is not None:
        b = dequantize_words(b.mT, scale_b, dtype).mT
    a, b, out_gradient = (None if tensor is None else tensor.to(dtype) for tensor in (a, b, gradient))
    a_gradient = b_gradient = bias_gradient = None
    if b is not None and out_gradient is not None:
        a_gradient = _call_matmul_op(out_gradient, b.mT, *_NO_OPTIONS).sum_to_size(a_shape).to(a_dtype)
    if a is not None and out_gradient is not None:
        if len(b_shape) == 2:  # The sum over the batch becomes part of the product.
            a, out_gradient = a.flatten(0, -2), out_gradient.flatten(0, -2)
        b_gradient = _call_matmul_op(a.mT, out_gradient, *_NO_OPTIONS).sum_to_size(b_shape).to(b_dtype)
    if ctx.needs_input_grad[2]:
        bias_gradient = gradient.flatten(0, -2).sum(0, dtype=torch.float32).to(bias_dtype)
    return a_gradient, b_gradient, bias_gradient, None, None, None, None


_call_matmul_op = register_derivative(_matmul_op, _compute_gradients, _save_for_backward)


def _copy_to_out(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is None:
        return result
    check_out(out, result.shape, result.dtype, result.device)
    return out.copy_(result)


def _multiply_vectors(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None, **kwargs: Any) -> torch.Tensor:
    """Multiply with a 1D operand. As in torch, it is a row on the left or a column on the right, and is squeezed."""
    result = matmul(a.unsqueeze(0) if a.ndim == 1 else a, b.unsqueeze(1) if b.ndim == 1 else b, **kwargs)
    result = result.squeeze([-2] * (a.ndim == 1) + [-1] * (b.ndim == 1))
    return _copy_to_out(result, out)


def unpack_weight(
    a: torch.Tensor, b: Any, scale_a: Any, scale_b: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the operator's arguments `a`, `b` and `scale_b` for a product with a 4-bit weight."""
    if isinstance(b, QuantizedWeight):
        raise InvalidOperands(f"a QuantizedWeight has shape [N, K], here {list(b.shape)}: pass weight.T as b")
    if scale_a is not None or scale_b is not None:
        raise InvalidOperands("a 4-bit weight contains its scales, so scale_a and scale_b must be None")
    column_order = b.weight.column_order
    if column_order is not None and isinstance(a, torch.Tensor) and a.shape[-1:] == column_order.shape:
        a = a.index_select(-1, column_order)
    return a, b.weight.words.mT, b.weight.scales


def flatten_rows(a: torch.Tensor, scale_a: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return `a` as a matrix, and `scale_a` with the same leading dimensions flattened."""
    if scale_a is not None and scale_a.numel() != 1 and a.ndim != 2:
        if scale_a.shape[:-1] != a.shape[:-1]:
            raise InvalidOperands(
                f"scale_a must have one element or the leading dimensions {list(a.shape[:-1])} of a, but has shape "
                f"{list(scale_a.shape)}"
            )
        scale_a = scale_a.unsqueeze(0).flatten(0, -2)
    return a.unsqueeze(0).flatten(0, -2) if a.ndim else a, scale_a


def matmul(
    a: torch.Tensor,
    b: torch.Tensor | TransposedWeight,
    *,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    activation: Activation | Literal["swiglu"] | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return `activation(a @ b + bias)`, accumulated in fp32. Shapes broadcast as in `torch.matmul`.

    fp32 operands are rounded to TF32 only if `torch.backends.cuda.matmul.fp32_precision` is "tf32". The result has
    dtype `out_dtype`, which defaults to the dtype of the operands, or to bfloat16 for fp8. "swiglu" returns
    `silu(gate) * up` of the two halves of the columns.

    `b` may be the transpose of a `QuantizedWeight`. fp8 operands are multiplied by `scale_a` and `scale_b`, which have
    one element, or one for each row of `a` or column of `b`, or one for each 128 elements along either dimension.
    """
    if isinstance(b, _WEIGHT_TYPES):
        a, b, scale_b = unpack_weight(a, b, scale_a, scale_b)
    optional_tensors = [tensor for tensor in (bias, out, scale_a, scale_b) if tensor is not None]
    needs_gradient, can_skip_dispatcher = inspect_tensors("matmul", (a, b, *optional_tensors))
    if needs_gradient and out is not None:
        raise InvalidOperands("out= does not support automatic differentiation, but an argument requires grad")
    if scale_a is None and (a.ndim == 1 or b.ndim == 1):
        return _multiply_vectors(a, b, out, scale_b=scale_b, bias=bias, activation=activation, out_dtype=out_dtype)
    if scale_a is not None and a.ndim not in (0, 2) and b.ndim == 2:
        rows, scale_a = flatten_rows(a, scale_a)
        result = matmul(
            rows, b, scale_a=scale_a, scale_b=scale_b, bias=bias, activation=activation, out_dtype=out_dtype
        )
        return _copy_to_out(result.view(*a.shape[:-1], b.shape[1]), out)
    if out is None and torch.is_autocast_enabled():
        a, b = apply_autocast(a), apply_autocast(b)
    if activation == "swiglu":
        if needs_gradient or out_dtype or bias is not None or scale_a is not None or scale_b is not None:
            product = matmul(a, b, scale_a=scale_a, scale_b=scale_b, bias=bias, out_dtype=out_dtype)
            return _copy_to_out(apply_swiglu(product), out)
        return _copy_to_out(multiply_gated(a, b, can_skip_dispatcher), out)
    # The gradient of the activation needs its input, which the fused kernel does not store.
    if needs_gradient and activation in TORCH_ACTIVATIONS:
        return TORCH_ACTIVATIONS[activation](_call_matmul_op(a, b, bias, None, out_dtype, scale_a, scale_b))
    # The dispatcher would have no effect, and takes more host time than the rest of the call.
    if can_skip_dispatcher:
        return multiply(a, b, bias, activation, out_dtype, out, DEFAULT_OPTIONS, scale_a, scale_b)
    return _copy_to_out(_call_matmul_op(a, b, bias, activation, out_dtype, scale_a, scale_b), out)
