"""The parts of the matmul benchmark for 4-bit weights, scaled fp8 and full-precision fp32."""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tritonkit.kernels.matmul.config import WeightFormat
from tritonkit.kernels.matmul.op import matmul
from tritonkit.kernels.matmul.quantization import quantize_weight
from tritonkit.kernels.matmul.quantized_weight import QuantizedWeight
from tritonkit.tools.bench.graph_timing import count_operand_sets, measure_graphs
from tritonkit.tools.bench.measure import PerformanceTargets, print_table
from tritonkit.tools.bench.workloads.fp32_data import FP32_DISTRIBUTIONS, compute_componentwise_error

Shape = tuple[int, int, int]
Calls = dict[str, list[Callable[[], torch.Tensor]]]

_INT4_TARGETS = {(1, 14336, 4096): 1.6, (16, 14336, 4096): 2.5, (64, 14336, 4096): 1.7}
_FP8_SHAPES = [(16, 14336, 4096), (128, 7168, 7168), (4096, 4096, 4096)]
_FP32_SHAPE = (4096, 4096, 4096)
_SMALL_FP32_SHAPES = [(1024, 1024, 1024), (512, 512, 512), (64, 4096, 4096), (1, 4096, 4096)]
_FP32_ERROR_DEPTHS = (256, 4096)
_BF16_TOLERANCE, _FP32_TOLERANCE = 3e-3, 3e-6
_GROUP_SIZE, _SYMMETRIC_ZERO_POINT, _INNER_K_TILES = 128, 8, 8
_REPEAT_COUNT = 4  # A graph of only a few microseconds would mostly time its own launch.


def _format_row(shape: Shape, times: dict[str, float]) -> dict[str, Any]:
    peers = {f"{name} us": us for name, us in times.items() if name != "tritonkit"}
    row = {"M x N x K": "x".join(map(str, shape)), "us": times["tritonkit"]}
    return row | {"x the fastest": min(peers.values()) / times["tritonkit"]} | peers


def _make_int4_weight(n: int, k: int) -> tuple[QuantizedWeight, tuple[torch.Tensor, torch.Tensor]]:
    """Return a random weight, and the same weight as the arguments of `torch._weight_int4pack_mm`."""
    codes = torch.randint(16, (n, k), device="cuda", dtype=torch.uint8)
    zero_points = torch.randint(6, 11, (n, k // _GROUP_SIZE), device="cuda")
    scales = torch.rand(n, k // _GROUP_SIZE, device="cuda", dtype=torch.bfloat16)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], _INNER_K_TILES)
    scales_and_offsets = torch.stack([scales.T, (_SYMMETRIC_ZERO_POINT - zero_points.T) * scales.T], -1)
    return QuantizedWeight.from_int4(codes, scales, zero_points), (packed, scales_and_offsets)


def _measure_4bit(shape: Shape, format: WeightFormat) -> dict[str, float]:
    m, n, k = shape
    a, weights, calls = torch.randn(m, k, device="cuda", dtype=torch.bfloat16), [], Calls()
    for _ in range(count_operand_sets(n * k // 2)):
        if format == "int4":
            weight, (packed, scales) = _make_int4_weight(n, k)
            call = functools.partial(torch._weight_int4pack_mm, a, packed, _GROUP_SIZE, scales)
            calls.setdefault("int4pack", []).append(call)
        else:
            weight = quantize_weight(torch.randn(n, k, device="cuda"), format)
        weights.append(weight)
        calls.setdefault("tritonkit", []).append(functools.partial(matmul, a, weight.T))
        calls.setdefault("bf16", []).append(functools.partial(torch.matmul, a, weight.dequantize().T))
    repeated = {name: functions * _REPEAT_COUNT for name, functions in calls.items()}
    return measure_graphs(
        repeated,
        lambda index: a.double() @ weights[index % len(weights)].dequantize(torch.float32).double().T,
        _BF16_TOLERANCE,
    )


def benchmark_4bit(targets: PerformanceTargets, shapes: Sequence[Shape]) -> None:
    rows, formats = list[dict[str, Any]](), tuple[WeightFormat, ...](("int4", "mxfp4"))
    for format in formats:
        for shape in [*_INT4_TARGETS, *shapes]:
            rows.append({"format": format} | _format_row(shape, _measure_4bit(shape, format)))
            min_speedup = _INT4_TARGETS.get(shape, 1) if format == "int4" else 1
            targets.check_at_least(f"{format} {rows[-1]['M x N x K']}", rows[-1]["x the fastest"], min_speedup)
    print_table(rows)


def _measure_fp8(shape: Shape, is_blockwise: bool) -> dict[str, float]:
    m, n, k = shape
    a, *weights = (
        torch.randn(row_count, k, device="cuda").to(torch.float8_e4m3fn)
        for row_count in [m, *[n] * count_operand_sets(n * k)]
    )
    scale_a, scale_b = torch.rand(m, 1, device="cuda"), torch.rand(1, n, device="cuda")
    expanded_a, expanded_b = scale_a, scale_b
    if is_blockwise:  # cuBLAS takes only these layouts.
        scale_a = torch.rand(k // _GROUP_SIZE, m, device="cuda").T
        scale_b = torch.rand(n // _GROUP_SIZE, k // _GROUP_SIZE, device="cuda").T
        expanded_a = scale_a.repeat_interleave(_GROUP_SIZE, 1)
        expanded_b = scale_b.repeat_interleave(_GROUP_SIZE, 0).repeat_interleave(_GROUP_SIZE, 1)
    scales = {"scale_a": scale_a, "scale_b": scale_b, "out_dtype": torch.bfloat16}
    implementations: dict[str, Any] = {"tritonkit": matmul, "_scaled_mm": torch._scaled_mm}
    return measure_graphs(
        {
            name: [functools.partial(function, a, weight.T, **scales) for weight in weights]
            for name, function in implementations.items()
        },
        lambda index: (a.double() * expanded_a) @ (weights[index].T.double() * expanded_b),
        _BF16_TOLERANCE,
    )


def benchmark_fp8(targets: PerformanceTargets, shapes: Sequence[Shape]) -> None:
    rows: list[dict[str, Any]] = []
    for shape in [*_FP8_SHAPES, *shapes]:
        for scales in ("row", "block"):
            rows.append({"scales": scales} | _format_row(shape, _measure_fp8(shape, scales == "block")))
            targets.check_at_least(f"fp8 {rows[-1]['M x N x K']}, {scales} scales", rows[-1]["x the fastest"], 1)
    print_table(rows)
    mean = statistics.geometric_mean(row["x the fastest"] for row in rows)
    print(f"geometric mean: {mean:.2f}\n")
    targets.check_at_least("the geometric mean of scaled fp8", mean, 1.15)


def _measure_fp32(shape: Shape) -> dict[str, float]:
    m, n, k = shape
    a, b = torch.randn(m, k, device="cuda"), torch.randn(n, k, device="cuda").T
    calls: Calls = {"tritonkit": [lambda: matmul(a, b)], "cuBLAS": [lambda: a @ b]}
    return measure_graphs(calls, lambda _: a.double() @ b.double(), _FP32_TOLERANCE)


def benchmark_fp32(targets: PerformanceTargets, shapes: Sequence[Shape]) -> None:
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    rows = [_format_row(shape, _measure_fp32(shape)) for shape in [_FP32_SHAPE, *_SMALL_FP32_SHAPES, *shapes]]
    print_table(rows)
    targets.check_at_least("fp32 over cuBLAS", rows[0]["x the fastest"], 2.2)
    rows = []
    for (name, make_operands), k in itertools.product(FP32_DISTRIBUTIONS.items(), _FP32_ERROR_DEPTHS):
        a, b = make_operands(_FP32_SHAPE[0], k)
        results, expected = (matmul(a, b), a @ b), a.double() @ b.double()
        error, cublas_error = (compute_componentwise_error(result, a, b) for result in results)
        norm_error, cublas_norm_error = (float((result - expected).norm() / expected.norm()) for result in results)
        row = {"data": name, "K": k, "componentwise error": error, "of cuBLAS": cublas_error}
        rows.append(row | {"normwise error": norm_error, "of cuBLAS, normwise": cublas_norm_error})
        targets.check_at_most(f"the fp32 error on {name} data with K={k}", error, cublas_error)
    print_table(rows, ".2e")
