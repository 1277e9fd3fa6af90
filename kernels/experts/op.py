"""`tritonkit.grouped_matmul` and `tritonkit.apply_experts`, and the `torch.library` operators that implement them."""

from collections.abc import Sequence
from typing import Any

import torch

from tritonkit.kernels.experts import execution
from tritonkit.kernels.experts.validation import LayerArguments, validate_grouped_matmul, validate_layer
from tritonkit.kernels.matmul.errors import InvalidOperands
from tritonkit.kernels.matmul.quantized_weight import QuantizedWeight
from tritonkit.kernels.operators import apply_autocast, inspect_tensors, register_derivative

_LayerGradients = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


@torch.library.custom_op("tritonkit::grouped_matmul", mutates_args=())
def _grouped_matmul_op(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return execution.multiply_groups(a, b, offsets)


@_grouped_matmul_op.register_fake
def _(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return a.new_empty(validate_grouped_matmul(a, b, offsets))


def _save_operands(ctx: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    a, b, offsets = inputs
    ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None, offsets)
    ctx.is_b_transposed = b.stride(-2) == 1


def _compute_operand_gradients(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    a, b, offsets = ctx.saved_tensors
    a_gradient = b_gradient = None
    is_ragged_k = gradient.ndim == 3
    if b is not None:
        a_gradient = (
            _call_grouped_op(b, gradient.mT, offsets).T if is_ragged_k else _call_grouped_op(gradient, b.mT, offsets)
        )
    if a is not None and ctx.is_b_transposed and not is_ragged_k:  # Autograd copies a gradient of another layout.
        b_gradient = _call_grouped_op(gradient.T, a, offsets).mT
    elif a is not None:
        b_gradient = _call_grouped_op(a.T, gradient, offsets)
    return a_gradient, b_gradient, None


_call_grouped_op = register_derivative(_grouped_matmul_op, _compute_operand_gradients, _save_operands)


def grouped_matmul(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Return one product for each group, accumulated in fp32. Group `g` is the range `offsets[g - 1]:offsets[g]`.

    With `a` of shape (M, K) and `b` of shape (G, K, N), `result[group] = a[group] @ b[g]`, and the rows after the last
    group are zero. With `b` of shape (K, N), `result[g] = a[:, group] @ b[group]`.
    """
    _, can_skip_dispatcher = inspect_tensors("grouped_matmul", (a, b, offsets))
    if torch.is_autocast_enabled():
        a, b = apply_autocast(a), apply_autocast(b)
    return execution.multiply_groups(a, b, offsets) if can_skip_dispatcher else _call_grouped_op(a, b, offsets)


def _pad_results(results: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return results[0], results[1] if len(results) > 1 else results[0].new_empty(0)


@torch.library.custom_op("tritonkit::apply_experts", mutates_args=())
def _apply_experts_op(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    gate_up_scale: torch.Tensor | None,
    down_scale: torch.Tensor | None,
    saves_preactivation: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output, and the preactivation that the backward pass needs. That is empty unless it is saved."""
    arguments = LayerArguments(x, gate_up, down, expert_ids, expert_weights, gate_up_scale, down_scale)
    return _pad_results(execution.run_forward_pass(arguments, saves_preactivation))


@_apply_experts_op.register_fake
def _(*inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    validate_layer(arguments := LayerArguments(*inputs[:-1]))
    return _pad_results(execution.allocate_results(arguments, inputs[-1]))


def _pad_gradients(gradients: list[torch.Tensor], needs_gradient: Sequence[bool]) -> _LayerGradients:
    weight_gradient, *remaining = gradients
    x, gate_up, down = (remaining.pop(0) if is_needed else weight_gradient.new_empty(0) for is_needed in needs_gradient)
    return x, gate_up, down, weight_gradient


@torch.library.custom_op("tritonkit::apply_experts_backward", mutates_args=())
def _apply_experts_backward_op(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    gate_up_scale: torch.Tensor | None,
    down_scale: torch.Tensor | None,
    preactivation: torch.Tensor,
    out_gradient: torch.Tensor,
    needs_gradient: list[bool],
) -> _LayerGradients:
    """Return the gradients of `x`, `gate_up` and `down`, which are empty unless needed, and of `expert_weights`."""
    arguments = LayerArguments(x, gate_up, down, expert_ids, expert_weights, gate_up_scale, down_scale)
    gradients = execution.run_backward_pass(arguments, preactivation, out_gradient, needs_gradient)
    return _pad_gradients(gradients, needs_gradient)


@_apply_experts_backward_op.register_fake
def _(*inputs: Any) -> _LayerGradients:
    return _pad_gradients(execution.allocate_gradients(LayerArguments(*inputs[:-3]), inputs[-1]), inputs[-1])


def _reject_second_derivative(*_: Any) -> None:
    raise InvalidOperands("apply_experts has no second derivative")


_call_backward_op = register_derivative(
    _apply_experts_backward_op, _reject_second_derivative, lambda ctx, inputs, output: None
)


def _save_layer(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    *tensors, saves_preactivation = inputs
    if not saves_preactivation:
        raise InvalidOperands("an argument requires grad, so saves_preactivation must be True")
    if any(ctx.needs_input_grad[5:]):
        raise InvalidOperands("apply_experts has no derivative with respect to scales: set requires_grad=False")
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _compute_layer_gradients(ctx: Any, out_gradient: torch.Tensor | None, _: Any) -> tuple[torch.Tensor | None, ...]:
    if out_gradient is None:
        return (None,) * len(ctx.needs_input_grad)
    needs_gradient = list(ctx.needs_input_grad[:3])
    *gradients, weight_gradient = _call_backward_op(*ctx.saved_tensors, out_gradient, needs_gradient)
    leading = (gradient if is_needed else None for gradient, is_needed in zip(gradients, needs_gradient, strict=True))
    return *leading, None, weight_gradient, None, None, None


_call_experts_op = register_derivative(_apply_experts_op, _compute_layer_gradients, _save_layer)


def _unpack_weight(
    name: str, weight: torch.Tensor | QuantizedWeight, scale: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the operator's arguments for the weight `name` and its scale."""
    if not isinstance(weight, QuantizedWeight):
        return weight, scale
    if scale is not None:
        raise InvalidOperands(f"a QuantizedWeight contains its scales, so {name}_scale must be None")
    if weight.column_order is not None:
        raise InvalidOperands(f"{name} has a column_order, from GPTQ's activation order, which experts do not support")
    return weight.words, weight.scales


def apply_experts(
    x: torch.Tensor,
    gate_up: torch.Tensor | QuantizedWeight,
    down: torch.Tensor | QuantizedWeight,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    *,
    gate_up_scale: torch.Tensor | None = None,
    down_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the output of a mixture-of-experts layer with SwiGLU experts, in the shape of `x`.

    For each token, that is the sum over its `expert_ids` e and `expert_weights` w of `w * down[e] @ (silu(gate) * up)`,
    where `gate` and `up` are the halves of `gate_up[e] @ x`. `x` has shape (T, H), `gate_up` (E, 2 * I, H), `down`
    (E, H, I), and the other two (T, top_k). fp8 weights are multiplied by `gate_up_scale` and `down_scale`.
    """
    gate_up, gate_up_scale = _unpack_weight("gate_up", gate_up, gate_up_scale)
    down, down_scale = _unpack_weight("down", down, down_scale)
    scales = [scale for scale in (gate_up_scale, down_scale) if scale is not None]
    tensors = (x, gate_up, down, expert_ids, expert_weights, *scales)
    needs_gradient, can_skip_dispatcher = inspect_tensors("apply_experts", tensors)
    if torch.is_autocast_enabled():
        x, gate_up, down = apply_autocast(x), apply_autocast(gate_up), apply_autocast(down)
    arguments = (x, gate_up, down, expert_ids, expert_weights, gate_up_scale, down_scale)
    if can_skip_dispatcher:
        return execution.run_forward_pass(LayerArguments(*arguments))[0]
    return _call_experts_op(*arguments, needs_gradient)[0]
