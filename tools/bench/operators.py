"""Calls of liger-kernel and fla-core, at sizes that are not powers of two. Neither library is a dependency."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

Operator = Callable[["InputFactory"], Any]


class InputFactory:
    """Creates seeded random inputs. It records the autograd leaves, because their gradients are compared too."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.leaves: list[torch.Tensor] = []

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        self.leaves.append(torch.randn(shape, device="cuda").to(dtype).requires_grad_())
        return self.leaves[-1] * 1  # Some operators overwrite their input.

    def make_labels(self, count: int, class_count: int) -> torch.Tensor:
        return torch.randint(class_count, (count,), device="cuda")

    def make_heads(self, *trailing_shape: int) -> torch.Tensor:
        return self(2, 100, 3, *trailing_shape, dtype=torch.bfloat16)

    def make_qkv(self) -> list[torch.Tensor]:
        q, k = (functional.normalize(self.make_heads(48), dim=-1) for _ in range(2))
        return [q, k, self.make_heads(40)]

    def make_decay(self, *trailing_shape: int) -> torch.Tensor:
        return functional.logsigmoid(self(2, 100, 3, *trailing_shape))


def _bind_operators(
    module: str, prefix: str, calls: dict[str, Callable[[InputFactory], list[Any]]]
) -> dict[str, Operator]:
    def bind_operator(name: str) -> Operator:
        return lambda inputs: getattr(importlib.import_module(module), prefix + name)(*calls[name](inputs))

    return {prefix + name: bind_operator(name) for name in calls}


LIGER = _bind_operators(
    "liger_kernel.transformers.functional",
    "liger_",
    {
        "cross_entropy": lambda inputs: [inputs(37, 1003), inputs.make_labels(37, 1003)],
        "fused_linear_cross_entropy": lambda inputs: [inputs(37, 100), inputs(1003, 100), inputs.make_labels(37, 1003)],
        "fused_linear_jsd": lambda inputs: [
            inputs(21, 100),
            inputs(503, 100),
            inputs(21, 100).detach(),
            inputs(503, 100).detach(),
        ],
        "geglu": lambda inputs: [inputs(37, 300), inputs(37, 300)],
        "swiglu": lambda inputs: [inputs(37, 300), inputs(37, 300)],
        "group_norm": lambda inputs: [inputs(3, 12, 50), inputs(12), inputs(12), 12, 4, 1e-6],
        "jsd": lambda inputs: [inputs(21, 503).log_softmax(1), inputs(21, 503).log_softmax(1).detach()],
        "kl_div": lambda inputs: [inputs(21, 503).log_softmax(1), inputs(21, 503).softmax(1).detach()],
        "tvd": lambda inputs: [inputs(21, 503).softmax(1), inputs(21, 503).softmax(1).detach()],
        "sparsemax": lambda inputs: [inputs(21, 70)],
        "softmax": lambda inputs: [inputs(21, 700)],
        "layer_norm": lambda inputs: [inputs(371, 300), inputs(300), inputs(300), 1e-6],
        "rms_norm": lambda inputs: [inputs(371, 300), inputs(300), 1e-6],
        "fused_add_rms_norm": lambda inputs: [inputs(371, 300), inputs(371, 300), inputs(300), 1e-6],
        "poly_norm": lambda inputs: [inputs(37, 300), inputs(3), inputs()],
        "relu_squared": lambda inputs: [inputs(37, 300)],
        "rope": lambda inputs: [
            inputs(2, 6, 9, 48),
            inputs(2, 3, 9, 48),
            inputs(1, 9, 48).detach(),
            inputs(1, 9, 48).detach(),
        ],
        "multi_token_attention": lambda inputs: [inputs(2, 3, 21, 21), inputs(3, 3, 3, 3), inputs(3), 1, 1],
    },
)
FLA = _bind_operators(
    "fla.ops",
    "",
    {
        "chunk_gla": lambda inputs: [*inputs.make_qkv(), inputs.make_decay(48)],
        "chunk_simple_gla": lambda inputs: inputs.make_qkv(),
        "chunk_retention": lambda inputs: inputs.make_qkv(),
        "chunk_linear_attn": lambda inputs: inputs.make_qkv(),
        "chunk_delta_rule": lambda inputs: [*inputs.make_qkv(), inputs.make_heads().sigmoid()],
        "fused_chunk_retention": lambda inputs: inputs.make_qkv(),
        "fused_chunk_linear_attn": lambda inputs: inputs.make_qkv(),
        "fused_recurrent_gla": lambda inputs: [*inputs.make_qkv(), inputs.make_decay(48)],
        "fused_recurrent_simple_gla": lambda inputs: [*inputs.make_qkv(), inputs.make_decay()],
        "fused_recurrent_retention": lambda inputs: inputs.make_qkv(),
        "fused_recurrent_linear_attn": lambda inputs: inputs.make_qkv(),
        "fused_recurrent_delta_rule": lambda inputs: [*inputs.make_qkv(), inputs.make_heads().sigmoid()],
        "fused_recurrent_rwkv6": lambda inputs: [
            *inputs.make_qkv(),
            inputs.make_decay(48),
            inputs(3, 48, dtype=torch.bfloat16),
        ],
        "fused_recurrent_hgrn": lambda inputs: [inputs(2, 100, 70), functional.logsigmoid(inputs(2, 100, 70))],
        "parallel_attn": lambda inputs: inputs.make_qkv(),
        "parallel_retention": lambda inputs: inputs.make_qkv(),
        "parallel_simple_gla": lambda inputs: [*inputs.make_qkv(), inputs.make_decay()],
    },
)
