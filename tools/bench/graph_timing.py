"""Times implementations of one operation in interleaved CUDA graphs, and checks their results."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

_ROUND_COUNT = 30
_MIN_WORKING_SET_BYTES, _MAX_OPERAND_SETS, _MIN_CALLS_PER_GRAPH = 110 << 20, 24, 4


def count_operand_sets(set_bytes: int) -> int:
    """Return how many sets of operands together exceed the L2 cache."""
    return min(max(math.ceil(_MIN_WORKING_SET_BYTES / set_bytes), 2), _MAX_OPERAND_SETS)


def measure_alternating_us(actions: Mapping[str, Callable[[], Any]], round_count: int) -> dict[str, float]:
    """Return the median GPU time of each action. They alternate, so that all run at the same clock frequencies."""
    events: dict[str, list[Any]] = {name: [] for name in actions}
    for index in range(round_count):
        for name in list(actions)[:: -1 if index % 2 else 1]:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            actions[name]()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: statistics.median(start.elapsed_time(end) for start, end in events[name]) * 1e3 for name in actions}


def measure_graphs(
    calls: Mapping[str, Sequence[Callable[[], torch.Tensor]]],
    compute_expected: Callable[[int], torch.Tensor],
    tolerance: float,
) -> dict[str, float]:
    """Return the median microseconds of each implementation, which has one call for each set of operands.

    The results for set `index` must have a relative error below `tolerance` against `compute_expected(index)`, or twice
    that unless the implementation is named "tritonkit".
    """
    torch.cuda.empty_cache()  # Earlier graphs' pools cannot be freed during a capture.
    graphs, results = {name: torch.cuda.CUDAGraph() for name in calls}, {}
    for name, functions in calls.items():
        functions[0]()
        graphs[name].capture_begin()
        results[name] = [call() for call in [*functions] * math.ceil(_MIN_CALLS_PER_GRAPH / len(functions))]
        graphs[name].capture_end()
    us = measure_alternating_us({name: graph.replay for name, graph in graphs.items()}, _ROUND_COUNT)
    for index in range(set_count := max(map(len, calls.values()))):
        expected = compute_expected(index)
        for name, outputs in results.items():
            for output in outputs[index::set_count]:
                error = float((output - expected).norm() / expected.norm())
                if not error < tolerance * (1 if name == "tritonkit" else 2):
                    raise AssertionError(f"{name} has a relative error of {error:.1e} at shape {list(output.shape)}")
    return {name: us[name] / len(results[name]) for name in calls}
