"""Steps whose kernels `torch.compile` generates. A builder returns the step, and the tensors that hold its results."""

import functools
import random
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

type CompiledStep = tuple[Callable[[], None], list[torch.Tensor]]

_OPTIONS = {"deterministic": True}  # Autotuning would otherwise determine the order of each reduction.


def build_training_step(*, has_new_sizes: bool = False) -> CompiledStep:
    """A transformer of 4 layers, on 12 sequences of 500 tokens. With `has_new_sizes`, each step has 400 to 560."""
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3000, 0.0, "gelu", batch_first=True, norm_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    model = torch.nn.Sequential(encoder, torch.nn.LayerNorm(768), torch.nn.Linear(768, 10_007)).cuda()
    all_inputs, all_labels = torch.randn(6720, 768, device="cuda"), torch.randint(10_007, (6720,), device="cuda")
    optimizer, generator = torch.optim.AdamW(model.parameters(), fused=True), random.Random(0)

    @torch.compile(options=dict(_OPTIONS))
    def compute_loss(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return torch.nn.functional.cross_entropy(model(x).flatten(0, 1), labels.flatten())

    def run_step() -> None:
        token_count = 12 * (generator.randint(400, 560) if has_new_sizes else 500)
        x, labels = all_inputs[:token_count].view(12, -1, 768).detach(), all_labels[:token_count].view(12, -1).detach()
        if has_new_sizes:
            for tensor in (x, labels):
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        optimizer.zero_grad()
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels' gradients differ from run to run.
            compute_loss(x, labels).backward()
        optimizer.step()

    return run_step, list(model.parameters())


def build_flex_attention(shape: tuple[int, int, int, int] = (4, 16, 4096, 64)) -> CompiledStep:
    """Causal attention with a position bias, forward and backward. `shape` is (batch, heads, tokens, head size)."""
    q, k, v, gradient = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(4))
    inputs, results = [tensor.requires_grad_() for tensor in (q, k, v)], list[torch.Tensor]()
    block_mask = create_block_mask(lambda _, __, row, column: row >= column, None, None, shape[2], shape[2], "cuda")
    attend = torch.compile(flex_attention, options=dict(_OPTIONS))

    def add_bias(
        score: torch.Tensor, _: torch.Tensor, __: torch.Tensor, row: torch.Tensor, column: torch.Tensor
    ) -> torch.Tensor:
        return score + (column - row) / 256

    def run_step() -> None:
        output = attend(q, k, v, score_mod=add_bias, block_mask=block_mask)
        results[:] = output, *torch.autograd.grad(output, inputs, gradient)

    return run_step, results


COMPILED_STEPS: dict[str, Callable[[], CompiledStep]] = {
    "training_step": build_training_step,
    "training_step_new_sizes": functools.partial(build_training_step, has_new_sizes=True),
    "flex_attention": build_flex_attention,
}
