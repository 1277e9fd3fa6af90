"""Times `tritonkit.apply_experts` against torch eager, `torch.compile`, triton_kernels and Liger."""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton.testing
from absl import app, flags

from tritonkit.kernels.experts.op import apply_experts
from tritonkit.tools.bench.graph_timing import measure_alternating_us
from tritonkit.tools.bench.measure import PerformanceTargets, measure_wall_us, print_table, require_gpu
from tritonkit.tools.bench.workloads.expert_peers import PEER_BUILDERS, LayerFunction
from tritonkit.tools.bench.workloads.experts import (
    Model,
    apply_experts_in_float64,
    compute_gradients,
    compute_relative_error,
    make_layer_arguments,
)

_SEED = flags.DEFINE_integer("seed", 0, "The seed for the data and for the random half of the cases.")
_PEERS = flags.DEFINE_list("peers", list(PEER_BUILDERS), "The implementations to compare with.")

MODELS = {
    "fine_7b": Model(1536, 256, 128, 8),
    "qwen3_30b": Model(2048, 768, 128, 8),
    "mixtral": Model(4096, 14336, 8, 2),
}
_DECODE_TOKENS, _MAX_FLOOR_RATIO = 16, 1.25
_BANDWIDTH_EFFICIENCY = 0.9  # The fraction of the nominal DRAM bandwidth that the memory floor assumes.
_ROUND_COUNT, _TOLERANCE = 20, 7e-3
_UNCAPTURED_PEERS = ("liger",)  # It synchronizes with the host.


class Case(NamedTuple):
    name: str
    model: Model
    token_count: int
    has_backward: bool = False
    min_speedup: float = 1


def generate_cases(seed: int) -> list[Case]:
    """Return the cases that have targets of their own, and as many with random sizes."""
    rng = random.Random(seed)
    cases = [Case(name, MODELS[name], 8192, False, x) for name, x in zip(MODELS, (2, 1.35, 1.05), strict=True)]
    cases.append(Case("fine_7b", MODELS["fine_7b"], 8192, True, 1.6))
    cases += [Case(name, model, _DECODE_TOKENS) for name, model in MODELS.items()]
    for case in list(cases):
        model = Model(256 * rng.randint(4, 12), 128 * rng.randint(2, 8), rng.randint(16, 128), rng.randint(2, 8))
        token_count = rng.randint(1, 256) if case.token_count == _DECODE_TOKENS else rng.randint(257, 8192)
        cases.append(Case("H {}, I {}, {} experts, top {}".format(*model), model, token_count, case.has_backward))
    return cases


class Comparison:
    """The implementations of one case, compiled, checked against float64 and captured in CUDA graphs."""

    def __init__(self, case: Case, peers: Sequence[str]) -> None:
        self.case, self._arguments = case, make_layer_arguments(case.model, case.token_count, "cuda")
        self._out_gradient = torch.randn_like(self._arguments[0])
        self._calls_per_round = 1 if case.token_count * case.model.intermediate_size > 1 << 24 else 4
        expected = self._run_layer(apply_experts_in_float64)
        functions = {"tritonkit": apply_experts} | {name: PEER_BUILDERS[name](self._arguments) for name in peers}
        if case.has_backward:
            functions.pop("triton_kernels", None)
        self._rounds = {name: self._prepare_round(name, function, expected) for name, function in functions.items()}

    def _run_layer(self, function: LayerFunction) -> tuple[torch.Tensor, ...]:
        if self.case.has_backward:
            return compute_gradients(function, self._arguments, self._out_gradient)
        return (function(*self._arguments),)

    def _prepare_round(self, name: str, function: LayerFunction, expected: Sequence[torch.Tensor]) -> Callable[[], Any]:
        def run_round() -> tuple[torch.Tensor, ...]:
            for _ in range(self._calls_per_round - 1):
                self._run_layer(function)
            return self._run_layer(function)

        results, graph = run_round(), torch.cuda.CUDAGraph()
        if name not in _UNCAPTURED_PEERS:
            with torch.cuda.graph(graph):
                results = run_round()
            graph.replay()
        errors = list(map(compute_relative_error, results, expected))
        if not all(error < _TOLERANCE * (1 if name == "tritonkit" else 2) for error in errors):
            raise AssertionError(f"{name} has relative errors of {errors} on {self.case}")
        # The closure also keeps alive the tensors of `function`, which the graph reads.
        return lambda: run_round() if name in _UNCAPTURED_PEERS else graph.replay()

    def measure_us(self) -> dict[str, float]:
        times = measure_alternating_us(self._rounds, _ROUND_COUNT)
        return {name: us / self._calls_per_round for name, us in times.items()}

    def compute_memory_floor_us(self) -> float:
        _, gate_up, down, expert_ids, _ = self._arguments
        weight_bytes = len(expert_ids.unique()) * (gate_up[0].nbytes + down[0].nbytes)
        return weight_bytes / (triton.testing.get_dram_gbps() * 1e3 * _BANDWIDTH_EFFICIENCY)


def measure_case(comparison: Comparison, targets: PerformanceTargets) -> dict[str, Any]:
    case, us = comparison.case, comparison.measure_us()
    passes = "forward and backward" if case.has_backward else "forward"
    label, own_us = f"{case.name}, {case.token_count} tokens, {passes}", us.pop("tritonkit")
    row = {"model": case.name, "tokens": case.token_count, "pass": passes, "us": own_us}
    row["x floor"] = floor_ratio = own_us / comparison.compute_memory_floor_us()
    if case.token_count == _DECODE_TOKENS:
        targets.check_at_most(f"{label} over the memory floor", floor_ratio, _MAX_FLOOR_RATIO)
    if us:
        row["x fastest peer"] = speedup = min(us.values()) / own_us
        targets.check_at_least(f"{label} over the fastest peer", speedup, case.min_speedup)
    return row | {f"{name} us": time for name, time in us.items()}


def benchmark_host_time() -> None:
    """Print the host time of a call, for a token count that was seen before and for a new one."""
    x, gate_up, down, expert_ids, expert_weights = make_layer_arguments(Model(256, 128, 8, 2), 256, "cuda")
    calls = [
        functools.partial(apply_experts, x[:count], gate_up, down, expert_ids[:count], expert_weights[:count])
        for count in range(2, 64)
    ]
    calls.pop()()
    row = {"new token count, us": measure_wall_us(lambda: calls.pop()(), len(calls) - 1)}
    calls[0]()
    print_table([row | {"repeated token count, us": measure_wall_us(calls[0], 100)}], ".1f")


def find_installed_peers(names: Sequence[str], targets: PerformanceTargets) -> list[str]:
    arguments, installed = make_layer_arguments(Model(64, 64, 8, 2), 8, "cuda"), []
    for name in names:
        try:
            PEER_BUILDERS[name](arguments)
            installed.append(name)
        except ImportError as error:
            targets.record_unmeasured(f"{name} was not compared: {error}")
    return installed


def main(_: Sequence[str]) -> int:
    if unknown := set(_PEERS.value) - set(PEER_BUILDERS):
        raise app.UsageError(f"--peers takes {', '.join(PEER_BUILDERS)}, and not {', '.join(unknown)}")
    require_gpu()
    torch.manual_seed(_SEED.value)
    targets = PerformanceTargets()
    peers = find_installed_peers(_PEERS.value, targets)
    print_table([measure_case(Comparison(case, peers), targets) for case in generate_cases(_SEED.value)])
    benchmark_host_time()
    return targets.report_results()


if __name__ == "__main__":
    app.run(main)
