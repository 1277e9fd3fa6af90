"""SwiGLU as an activation of `tritonkit.matmul`. The grouped kernels fuse it, with all rows in one group."""

import torch
from torch.nn import functional

from tritonkit.kernels.experts import execution
from tritonkit.kernels.matmul.errors import InvalidOperands
from tritonkit.kernels.matmul.execution import multiply
from tritonkit.kernels.matmul.validation import validate_arguments


def apply_swiglu(product: torch.Tensor) -> torch.Tensor:
    """Return `silu(gate) * up`, where `gate` and `up` are the halves of the last dimension of `product`."""
    if not product.ndim or product.shape[-1] % 2:
        raise InvalidOperands(
            f"swiglu needs an even number of columns, but the product has shape {list(product.shape)}"
        )
    gate, up = product.unflatten(-1, (2, product.shape[-1] // 2)).unbind(-2)
    return functional.silu(gate) * up


def _multiply_gated(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    result = execution.multiply_gated(a, b)
    return apply_swiglu(multiply(a, b)) if result is None else result


_gated_matmul_op = torch.library.custom_op("tritonkit::gated_matmul", _multiply_gated, mutates_args=())


@_gated_matmul_op.register_fake
def _(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    shape, dtype = validate_arguments(a, b, None, None, None)
    return apply_swiglu(a.new_empty(shape, dtype=dtype))


def multiply_gated(a: torch.Tensor, b: torch.Tensor, can_skip_dispatcher: bool) -> torch.Tensor:
    """Return `apply_swiglu(a @ b)`, fused where that is faster. It has no derivative."""
    return _multiply_gated(a, b) if can_skip_dispatcher else _gated_matmul_op(a, b)
