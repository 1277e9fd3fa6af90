"""Random arguments for an expert layer, and a float64 reference."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional


class Model(NamedTuple):
    hidden_size: int
    intermediate_size: int
    expert_count: int
    top_k: int


def make_layer_arguments(
    model: Model, token_count: int, device: str, dtype: torch.dtype = torch.bfloat16
) -> list[torch.Tensor]:
    """Return the five arguments of `apply_experts`. Tokens choose their experts uniformly."""
    hidden_size, intermediate_size, expert_count, top_k = model

    def make_tensor(*shape: int, scale: float = 1) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=dtype).mul_(scale)

    scores, expert_ids = torch.randn(token_count, expert_count, device=device).topk(top_k)
    return [
        make_tensor(token_count, hidden_size),
        make_tensor(expert_count, 2 * intermediate_size, hidden_size, scale=hidden_size**-0.5),
        make_tensor(expert_count, hidden_size, intermediate_size, scale=intermediate_size**-0.5),
        expert_ids,
        scores.softmax(-1).to(dtype),
    ]


def apply_experts_in_float64(
    x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, expert_ids: torch.Tensor, expert_weights: torch.Tensor
) -> torch.Tensor:
    x, out = x.double(), torch.zeros_like(x, dtype=torch.float64)
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        tokens, slots = torch.where(expert_ids == expert)
        gate, up = (x[tokens] @ first.double().T).chunk(2, -1)
        rows = (functional.silu(gate) * up) @ second.double().T
        out = out.index_add(0, tokens, rows * expert_weights[tokens, slots, None].double())
    return out


def compute_gradients(
    function: Callable[..., torch.Tensor],
    arguments: Sequence[torch.Tensor],
    out_gradient: torch.Tensor,
    indices: Sequence[int] = (0, 1, 2, 4),
) -> tuple[torch.Tensor, ...]:
    """Return the output of the layer `function`, and then its gradients for the arguments at `indices`."""
    leaves = [argument.detach().requires_grad_(index in indices) for index, argument in enumerate(arguments)]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, [leaves[index] for index in indices], out_gradient.to(out.dtype))


def compute_relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.double() - expected).detach().norm() / expected.detach().double().norm())
