"""What the library's functions do before they call their `torch.library` operators."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad

from tritonkit.kernels.matmul.errors import InvalidOperands

_PLAIN_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)


def register_derivative(
    operator: Any, backward: Callable[..., Any], setup_context: Callable[..., None]
) -> Callable[..., Any]:
    """Register `backward` with `operator`, and return a function that calls the operator, under `torch.func` too.

    `torch.func` rejects the `autograd.Function` that `register_autograd` generates, as it has no `setup_context`.
    """
    operator.register_autograd(backward, setup_context=setup_context)
    methods = {"forward": lambda *arguments: operator(*arguments), "setup_context": setup_context, "backward": backward}
    attributes = {name: staticmethod(method) for name, method in methods.items()} | {"generate_vmap_rule": True}
    function: Any = type(operator._name, (torch.autograd.Function,), attributes)
    # Dynamo cannot trace this under a transform. Unlike `torch.compiler.disable`, the wrapper imports it lazily.
    apply_function = _disable_dynamo(lambda *arguments: function.apply(*arguments))

    def call_operator(*arguments: Any) -> Any:
        return apply_function(*arguments) if torch._C._are_functorch_transforms_active() else operator(*arguments)

    return call_operator


def inspect_tensors(function_name: str, tensors: Iterable[torch.Tensor]) -> tuple[bool, bool]:
    """Return whether a gradient is needed, and whether the call can bypass torch's dispatcher.

    The dispatcher takes more host time than the rest of a call. Raise an error for a tensor that no kernel can read.
    """
    is_transformed = torch._C._are_functorch_transforms_active()
    needs_gradient = is_transformed and torch.is_grad_enabled()  # The wrappers of `vmap` hide `requires_grad`.
    is_plain = not (is_transformed or torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack())
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{function_name} takes tensors, but got {type(tensor).__name__}")
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise InvalidOperands(f"{function_name} takes only dense tensors, and not sparse or nested ones")
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise InvalidOperands(f"{function_name} has no forward-mode derivative: use reverse mode")
        needs_gradient = needs_gradient or (tensor.requires_grad and torch.is_grad_enabled())
        is_plain = is_plain and type(tensor) in _PLAIN_TENSOR_TYPES and not tensor.is_neg() and not tensor.is_meta
    return needs_gradient, is_plain and not needs_gradient


def apply_autocast(tensor: torch.Tensor) -> torch.Tensor:
    is_cast = tensor.dtype in (torch.float16, torch.bfloat16, torch.float32)
    return tensor.to(torch.get_autocast_dtype("cuda")) if is_cast else tensor
