"""Serving steps of vLLM's and fla's kernels, with new lengths at each step. Neither library is a dependency.

vLLM's kernel modules are loaded without the rest of vLLM, so its wheel only has to be on the path.
"""

import functools
import importlib
import importlib.util
import itertools
import random
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch.nn import functional

from tritonkit.tools.bench.workloads.serving import HEAD_DIM, HEADS, PAGE_COUNT, PAGE_SIZE, StepFactory, create_tensor

_QUERY_HEADS, _MAX_SEQUENCES, _MAX_LENGTH = 32, 64, 2048
_EXPERT_COUNT, _TOP_K, _EXPERT_TILE = 32, 4, 64
_VLLM_ATTRIBUTES = {
    "tl": tl,
    "triton": triton,
    "fp8_dtype": lambda: torch.float8_e4m3fn,
    "get_fp8_min_max": lambda: (-448.0, 448.0),
}


class _Placeholder(types.ModuleType):
    """Any module or object of vLLM that is not loaded. It is false, so every optional feature is off."""

    __path__ = ()  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self.__name__ == "KVQuantMode":
            return int(name != "NONE")
        return _VLLM_ATTRIBUTES.get(name) or _Placeholder(name)

    def __call__(self, *_: Any, **__: Any) -> bool:
        return False

    def __or__(self, _: Any) -> Any:
        return self

    def __bool__(self) -> bool:
        return False

    def __mro_entries__(self, _: Any) -> tuple[()]:
        return ()


class _VllmFinder:
    """Imports the modules in `names` from `directory`, and a placeholder for each other module of vLLM."""

    def __init__(self, directory: Path, names: tuple[str, ...]) -> None:
        self._directory, self._names = directory, names

    def find_spec(self, name: str, *_: Any) -> Any:
        if name in self._names:
            return importlib.util.spec_from_file_location(name, self._directory / f"{name.replace('.', '/')}.py")
        return importlib.util.spec_from_loader(name, self) if name.split(".")[0] == "vllm" else None  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> types.ModuleType:
        return _Placeholder(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        """Do nothing: a placeholder has no code."""


_ATTENTION, _CACHE_WRITE, _EXPERTS, _ = _VLLM_MODULES = (
    "vllm.v1.attention.ops.triton_unified_attention",
    "vllm.v1.attention.ops.triton_reshape_and_cache_flash",
    "vllm.model_executor.layers.fused_moe.fused_moe",
    "vllm.v1.attention.ops.triton_attention_helpers",
)


@functools.cache
def _install_vllm_finder() -> None:
    if not ((spec := importlib.util.find_spec("vllm")) and spec.origin):
        raise ModuleNotFoundError("this workload needs vLLM's wheel on the path: pip install --no-deps vllm")
    sys.meta_path.insert(0, _VllmFinder(Path(spec.origin).parents[1], _VLLM_MODULES))


def _import_vllm(name: str) -> Any:
    _install_vllm_finder()
    return importlib.import_module(name)


def _create_caches(device: str) -> list[torch.Tensor]:
    return [create_tensor(device, PAGE_COUNT, PAGE_SIZE, HEADS, HEAD_DIM) for _ in range(2)]


def build_vllm_attention(device: str) -> StepFactory:
    """A mixed batch: one sequence is being prefilled, and the others are decoding."""
    attend, caches = _import_vllm(_ATTENTION).unified_attention, _create_caches(device)
    q, out = (create_tensor(device, _MAX_LENGTH + _MAX_SEQUENCES, _QUERY_HEADS, HEAD_DIM) for _ in range(2))
    page_table = torch.randperm(PAGE_COUNT, device=device).int().view(_MAX_SEQUENCES, -1)

    def prepare_step(generator: random.Random) -> Callable[[], object]:
        lengths = [generator.randint(2, _MAX_LENGTH) for _ in range(generator.randint(8, _MAX_SEQUENCES))]
        query_lengths = [generator.randint(2, min(lengths[0], 256)), *[1] * (len(lengths) - 1)]
        starts = torch.tensor([0, *itertools.accumulate(query_lengths)], dtype=torch.int32, device=device)
        key_lengths, count = torch.tensor(lengths, dtype=torch.int32, device=device), sum(query_lengths)
        tensors, sizes = (q[:count], *caches, out[:count]), (starts, query_lengths[0], key_lengths, max(lengths))
        options = HEAD_DIM**-0.5, True, (-1, -1), page_table[: len(lengths)], 0, None, None, None
        return lambda: (attend(*tensors, *sizes, *options), out)

    return prepare_step


def build_vllm_cache_write(device: str) -> StepFactory:
    write, caches = _import_vllm(_CACHE_WRITE).triton_reshape_and_cache_flash, _create_caches(device)
    keys, scale = create_tensor(device, 2, 4096, HEADS, HEAD_DIM), torch.ones(1, device=device)

    def prepare_step(generator: random.Random) -> Callable[[], object]:
        count = generator.randint(16, 4096)
        slots = torch.tensor(generator.sample(range(PAGE_COUNT * PAGE_SIZE), count), device=device)
        arguments = *keys[:, :count], *caches, slots, "auto", scale, scale
        return lambda: (write(*arguments), caches)

    return prepare_step


def build_vllm_experts(device: str) -> StepFactory:
    multiply = _import_vllm(_EXPERTS).invoke_fused_moe_triton_kernel
    x, weights = create_tensor(device, 2048, 2048), create_tensor(device, _EXPERT_COUNT, 1536, 2048)
    out = create_tensor(device, 2048, _TOP_K, 1536)
    config = {"BLOCK_SIZE_M": _EXPERT_TILE, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 8}

    def prepare_step(generator: random.Random) -> Callable[[], object]:
        count, rows, experts = generator.randint(64, 2048), list[int](), list[int]()
        routing = [generator.randrange(_EXPERT_COUNT) for _ in range(count * _TOP_K)]
        for expert, group in itertools.groupby(
            sorted(range(len(routing)), key=routing.__getitem__), routing.__getitem__
        ):
            rows += (routed := list(group)) + [len(routing)] * (-len(routed) % _EXPERT_TILE)
            experts += [expert] * triton.cdiv(len(routed), _EXPERT_TILE)
        indices = [torch.tensor(values, dtype=torch.int32, device=device) for values in (rows, experts, [len(rows)])]
        arguments = x[:count], weights, out[:count], None, None, None, *indices, False, _TOP_K, config, tl.float16
        return lambda: (multiply(*arguments, False, False, False, False, False), out)

    return prepare_step


def _build_fla(name: str, gate_names: tuple[str, ...], device: str) -> StepFactory:
    """`gate_names` are the operator's inputs after q, k and v."""
    operator, shape = getattr(importlib.import_module("fla.ops"), name), (1, 8 * 1024, HEADS, HEAD_DIM)
    q, k, v, noise = (create_tensor(device, *shape).bfloat16() for _ in range(4))
    gates = {
        "channel_decay": functional.logsigmoid(noise.float()) / 16,
        "decay": functional.logsigmoid(noise[..., 0].float()),
        "beta": noise[..., 1].sigmoid(),
    }
    inputs = [functional.normalize(q, dim=-1), functional.normalize(k, dim=-1), v, *map(gates.__getitem__, gate_names)]

    def prepare_step(generator: random.Random) -> Callable[[], object]:
        starts = [0, *itertools.accumulate(generator.randint(16, 1024) for _ in range(generator.randint(2, 8)))]
        views, offsets = [tensor[:, : starts[-1]] for tensor in inputs], torch.tensor(starts, device=device)
        return lambda: operator(*views, cu_seqlens=offsets)

    return prepare_step


_FLA_GATES = {
    "chunk_gla": ("channel_decay",),
    "chunk_simple_gla": ("decay",),
    "chunk_delta_rule": ("beta",),
    "chunk_gated_delta_rule": ("decay", "beta"),
    "fused_recurrent_gla": ("channel_decay",),
}
THIRD_PARTY_WORKLOADS: dict[str, Callable[[str], StepFactory]] = {
    "vllm_attention": build_vllm_attention,
    "vllm_cache_write": build_vllm_cache_write,
    "vllm_experts": build_vllm_experts,
    **{name: functools.partial(_build_fla, name, gate_names) for name, gate_names in _FLA_GATES.items()},
}
