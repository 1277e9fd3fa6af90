"""Other implementations of an expert layer. Each builder takes the layer's arguments and returns a `LayerFunction`.

Liger (liger-kernel) and triton_kernels (from Triton 3.6's source) raise `ImportError` unless they are installed.
"""

import functools
import importlib
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch.nn import functional

LayerFunction = Callable[..., torch.Tensor]


def apply_experts_in_torch(
    x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, expert_ids: torch.Tensor, expert_weights: torch.Tensor
) -> torch.Tensor:
    sorted_ids, assignments = expert_ids.flatten().sort()
    offsets = torch.searchsorted(sorted_ids, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[assignments // expert_ids.shape[1]], gate_up.mT, offsets).chunk(2, -1)
    rows = torch._grouped_mm(functional.silu(gate) * up, down.mT, offsets)
    assignment_rows = assignments.scatter(0, assignments, torch.arange(len(assignments), device=x.device))
    return (rows[assignment_rows.view_as(expert_ids)] * expert_weights[..., None]).sum(1)


def build_compiled_peer(_: Sequence[torch.Tensor]) -> LayerFunction:
    torch.compiler.reset()  # Otherwise the shapes would exceed the recompilation limit.
    return torch.compile(apply_experts_in_torch, dynamic=False)


def build_liger_peer(arguments: Sequence[torch.Tensor]) -> LayerFunction:
    function = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    expert_ids = arguments[3].int()
    return lambda x, gate_up, down, _, expert_weights: function.apply(x, gate_up, down, expert_ids, expert_weights)


@triton.jit
def _apply_interleaved_swiglu(tile: tl.tensor) -> tl.tensor:
    gate, up = tl.split(tile.reshape(tile.shape[0], tile.shape[1] // 2, 2))
    return gate * tl.sigmoid(gate) * up


@functools.cache
def _create_fused_swiglu() -> object:
    ogs = importlib.import_module("triton_kernels.matmul_ogs")
    return ogs.FusedActivation(ogs.FnSpecs("interleaved_swiglu", _apply_interleaved_swiglu, (), reduction_n=2), ())


def build_triton_kernels_peer(arguments: Sequence[torch.Tensor]) -> LayerFunction:
    """Its routing starts from logits, so it includes a top-k. It has no backward pass."""
    ogs, tensor, topk = (importlib.import_module(f"triton_kernels.{name}") for name in ("matmul_ogs", "tensor", "topk"))
    _, gate_up, down, expert_ids, expert_weights = arguments
    interleaved = gate_up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    logits = torch.full((len(expert_ids), len(down)), -1e4, device=down.device)
    logits = logits.scatter(1, expert_ids, expert_weights.float().log()).half()

    def apply_experts(x: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        selection = topk.topk(logits, expert_ids.shape[1])
        metadata = selection.mask_metadata
        by_token, by_expert = metadata.row_sorted_indx, metadata.col_sorted_indx
        groups = tensor.make_ragged_tensor_metadata(metadata.col_sum, len(by_token))
        scales = selection.vals.flatten()[by_expert]
        routing = ogs.RoutingData(scales, groups.slice_sizes, len(down), expert_ids.shape[1], groups)
        gather, scatter = ogs.GatherIndx(by_expert, by_token), ogs.ScatterIndx(by_token, by_expert)
        hidden = ogs.matmul_ogs(x, interleaved.mT, None, routing, gather, fused_activation=_create_fused_swiglu())
        return ogs.matmul_ogs(hidden, down.mT, None, routing, scatter_indx=scatter, gammas=scales)

    return apply_experts


PEER_BUILDERS: dict[str, Callable[[Sequence[torch.Tensor]], LayerFunction]] = {
    "eager": lambda _: apply_experts_in_torch,
    "compiled": build_compiled_peer,
    "triton_kernels": build_triton_kernels_peer,
    "liger": build_liger_peer,
}
