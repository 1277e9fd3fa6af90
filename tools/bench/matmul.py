"""Times `tritonkit.matmul` against cuBLAS, and `tritonkit.prune_oversized` against full compilation."""

import functools
import math
import random
import statistics
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from absl import app, flags

from tritonkit.compiler.compat.resource_usage import compute_resource_usage
from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.kernels.matmul.config import Config
from tritonkit.kernels.matmul.config_selection import DEFAULT_OPTIONS, Options
from tritonkit.kernels.matmul.execution import get_prepared_call, multiply
from tritonkit.kernels.matmul.op import TORCH_ACTIVATIONS, matmul
from tritonkit.kernels.matmul.precompilation import precompile_matmul
from tritonkit.tools.bench import matmul_formats
from tritonkit.tools.bench.graph_timing import count_operand_sets, measure_graphs
from tritonkit.tools.bench.measure import PerformanceTargets, measure_wall_us, print_table, require_gpu
from tritonkit.tools.bench.workloads import standard

_SEED = flags.DEFINE_integer("seed", 0, "The seed for the random half of the shapes.")
_PARTS = flags.DEFINE_list(
    "parts",
    ["layouts", "stages", "shapes", "fusion", "4bit", "fp8", "fp32", "compilation", "host", "pruner"],
    "The parts to run.",
)

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32, "fp32": torch.float32}
_DTYPES["fp8"] = torch.float8_e4m3fn
_TOLERANCES = {"bf16": 3e-3, "fp16": 4e-4, "tf32": 4e-4, "fp32": 3e-6, "fp8": 3e-3}
_SIDE = 4096
_PROJECTIONS = [  # N and K in GPT-2, Llama 2 and 3, and Qwen 2.
    *[(2304, 768), (3072, 768), (768, 3072), (4096, 4096), (6144, 4096), (11008, 4096), (4096, 11008), (14336, 4096)],
    *[(4096, 14336), (5120, 5120), (13824, 5120), (8192, 8192), (3584, 3584), (18944, 3584), (1024, 4096)],
]

Implementation = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Case(NamedTuple):
    m: int
    n: int
    k: int
    layout: str = "NT"
    dtype: str = "bf16"
    batch: tuple[int, ...] = ()

    @property
    def sizes(self) -> tuple[int, ...]:
        return *self.batch, self.m, self.n, self.k

    def make_operands(self) -> tuple[torch.Tensor, torch.Tensor]:
        def make_operand(rows: int, columns: int, letter: str) -> torch.Tensor:
            values = torch.randn(*self.batch, rows * columns, device="cuda").to(_DTYPES[self.dtype])
            return values.unflatten(-1, (rows, columns)) if letter == "N" else values.unflatten(-1, (columns, rows)).mT

        return make_operand(self.m, self.k, self.layout[0]), make_operand(self.k, self.n, self.layout[1])


def generate_cases(seed: int) -> list[tuple[str, Case]]:
    """Return (category, case) pairs. Half of each category are random. Linear layers have transposed weights."""
    rng, samples = random.Random(seed), range(5)
    random_size = functools.partial(rng.randrange, 64, 1600, 64)
    sides = [256, 512, 1024, 2048, 8192, *(64 * rng.randint(4, 96) for _ in samples)]
    prefill = [(512, 4096, 4096), (2048, 6144, 4096), (4096, 14336, 4096), (4096, 4096, 14336), (8192, 3072, 768)]
    prefill += [(rng.randint(257, 8192), *rng.choice(_PROJECTIONS)) for _ in samples]
    decode = [(1, 4096, 4096), (16, 14336, 4096), (64, 4096, 14336), (128, 6144, 4096), (256, 8192, 8192)]
    decode += [(rng.randint(1, 256), *rng.choice(_PROJECTIONS)) for _ in samples]
    odd = [(127, 129, 131), (333, 555, 777), (1001, 1003, 1005), (4097, 4095, 4093), (7, 4099, 4097)]
    odd += [(rng.randint(50, 4000), rng.randint(50, 4000), rng.randint(50, 4000)) for _ in samples]
    # Aligned for TMA, but their rows straddle cache lines.
    ragged = [(1000, 1000, 1000), (3000, 3000, 3000), (595, 1240, 1768), (2000, 2504, 1432)]
    ragged += [(rng.randint(50, 4000), 8 * rng.randint(7, 500), 8 * rng.randint(7, 500)) for _ in range(4)]
    batches = [(512, 512, 64, 96), (1024, 128, 1024, 32), (256, 2048, 2048, 8)]  # As in attention, and experts.
    batches += [(random_size(), random_size(), random_size(), rng.randint(2, 48)) for _ in range(3)]
    return [
        *(("square", Case(n, n, n, "NN")) for n in sides),
        *(("projection", Case(*sizes)) for sizes in prefill),
        *(("small M", Case(*sizes)) for sizes in decode),
        *(("odd", Case(*sizes, "NN")) for sizes in odd),
        *(("multiples of 8", Case(*sizes, "NN")) for sizes in ragged),
        *(("batches", Case(m, n, k, batch=(count,))) for m, n, k, count in batches),
    ]


def measure_implementations(
    case: Case,
    implementations: dict[str, Implementation],
    epilogue: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> dict[str, float]:
    """Return the median microseconds of each implementation.

    Every result is compared with `epilogue` applied to the float64 product.
    """
    torch.backends.cuda.matmul.fp32_precision = "tf32" if case.dtype == "tf32" else "ieee"
    set_bytes = math.prod(case.batch) * (case.m + case.n) * case.k * _DTYPES[case.dtype].itemsize
    operand_sets = [case.make_operands() for _ in range(count_operand_sets(set_bytes))]
    return measure_graphs(
        {
            name: [functools.partial(implementation, *operands) for operands in operand_sets]
            for name, implementation in implementations.items()
        },
        lambda index: (epilogue or (lambda x: x))(operand_sets[index][0].double() @ operand_sets[index][1].double()),
        _TOLERANCES[case.dtype],
    )


def _format_config(case: Case, options: Options = DEFAULT_OPTIONS) -> str:
    plan = get_prepared_call(*case.make_operands(), options=options).plan
    assert plan
    config = plan.config
    features = {
        "portable": config.family == "portable",
        "swapped": config.swap,
        "packed": config.pack_a or config.pack_b,
    }
    features |= {f"split {config.splits}": config.splits > 1, f"multicasts {config.multicast}": bool(config.multicast)}
    return ", ".join([f"{config.rows}x{config.columns}, {config.stages} stages", *filter(features.get, features)])


def _compare_with_cublas(case: Case) -> dict[str, Any]:
    one, cublas = torch.ones((), device="cuda"), torch.matmul
    scaled_mm = functools.partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
    us = measure_implementations(case, {"cuBLAS": scaled_mm if case.dtype == "fp8" else cublas, "tritonkit": matmul})
    row = {"cuBLAS us": us["cuBLAS"], "us": us["tritonkit"], "TFLOP/s": 2e-6 * math.prod(case.sizes) / us["tritonkit"]}
    return row | {"x cuBLAS": us["cuBLAS"] / us["tritonkit"], "choice": _format_config(case)}


def benchmark_layouts(targets: PerformanceTargets) -> None:
    rows: list[dict[str, Any]] = []
    required_cases = [(dtype, layout) for dtype in ("bf16", "tf32") for layout in ("NN", "NT", "TN", "TT")]
    for dtype, layout in [*required_cases, ("fp16", "NN"), ("fp8", "NT"), ("fp32", "NN")]:
        rows.append({"dtype": dtype, "layout": layout} | _compare_with_cublas(Case(_SIDE, _SIDE, _SIDE, layout, dtype)))
        if (dtype, layout) in required_cases:
            min_speedup = 1.4 if (dtype, layout) == ("tf32", "TN") else 1
            targets.check_at_least(f"{dtype} {layout} over cuBLAS", rows[-1]["x cuBLAS"], min_speedup)
    print_table(rows, ".3f")


def benchmark_stages(targets: PerformanceTargets) -> None:
    case, rows = Case(_SIDE, _SIDE, _SIDE, "NT", "tf32"), list[dict[str, Any]]()
    for config in (None, Config("hopper", 128, 128, 32, 0)):
        exact_options, heuristic_options = Options(True, config), Options(False, config)
        us = measure_implementations(
            case,
            {
                "old": functools.partial(multiply, options=heuristic_options),
                "tritonkit": functools.partial(multiply, options=exact_options),
            },
        )
        row = {
            "old rule": _format_config(case, heuristic_options),
            "old us": us["old"],
            "exact model": _format_config(case, exact_options),
        }
        rows.append(
            {"tile": "pinned" if config else "chosen"}
            | row
            | {"us": us["tritonkit"], "x old": us["old"] / us["tritonkit"]}
        )
    print_table(rows, ".3f")
    targets.check_at_least("TF32 over the old rule", rows[0]["x old"], 1.13)


def benchmark_shapes(targets: PerformanceTargets) -> None:
    rows: list[dict[str, Any]] = []
    for category, case in generate_cases(_SEED.value):
        rows.append({"kind": category, "M x N x K": "x".join(map(str, case.sizes))} | _compare_with_cublas(case))
        targets.check_at_least(f"{rows[-1]['M x N x K']} over cuBLAS", rows[-1]["x cuBLAS"], 0.95)
    print_table(rows)
    summary: list[dict[str, Any]] = []
    for category in [*dict.fromkeys(row["kind"] for row in rows), "all"]:
        ratios = [row["x cuBLAS"] for row in rows if category in ("all", row["kind"])]
        summary.append({"kind": category, "geometric mean": statistics.geometric_mean(ratios), "worst": min(ratios)})
    print_table(summary)
    targets.check_at_least("the geometric mean over cuBLAS", summary[-1]["geometric mean"], 1.05)


def _measure_fusion(activation: Any) -> dict[str, Any]:
    """Time bias and `activation`. cuBLASLt's fused GELU is the tanh approximation, so it applies only to that."""
    bias, unfused = torch.randn(_SIDE, device="cuda", dtype=torch.bfloat16), TORCH_ACTIVATIONS[activation]
    implementations: dict[str, Implementation] = {
        "tritonkit": functools.partial(matmul, bias=bias, activation=activation),
        "addmm, then gelu": lambda a, b: unfused(torch.addmm(bias, a, b)),
        "torch.compile": torch.compile(lambda a, b: unfused(torch.addmm(bias, a, b))),
    }
    if activation == "gelu_tanh":
        implementations["cuBLASLt, fused"] = functools.partial(torch._addmm_activation, bias, use_gelu=True)
    us = measure_implementations(Case(_SIDE, _SIDE, _SIDE), implementations, lambda expected: unfused(expected + bias))
    tritonkit_us = us.pop("tritonkit")
    return {"activation": activation, "us": tritonkit_us, "x torch's fastest": min(us.values()) / tritonkit_us} | us


def benchmark_fusion(targets: PerformanceTargets) -> None:
    rows = [_measure_fusion(activation) for activation in ("gelu", "gelu_tanh")]
    print_table(rows, ".3f")
    for row in rows:
        targets.check_at_least(f"bias and {row['activation']} over torch", row["x torch's fastest"], 1.1)


def benchmark_host_time(targets: PerformanceTargets) -> None:
    rows: list[dict[str, Any]] = []
    for plan_name, case in {
        "one launch": Case(256, 256, 256),
        "split": Case(16, 256, 16384),
        "packed": Case(333, 555, 777),
        "packed and split": Case(129, 131, 16383),
    }.items():
        operands, row = case.make_operands(), dict[str, Any](plan=plan_name, choice=_format_config(case))
        implementations: dict[str, Implementation] = {"us": matmul, "torch.matmul us": torch.matmul}
        for name, function in implementations.items():
            times = []
            for _ in range(9):  # Few enough calls at a time that the launch queue never fills.
                torch.cuda.synchronize()
                times.append(measure_wall_us(functools.partial(function, *operands), 200))
            row[name] = statistics.median(times)
        rows.append(row)
        targets.check_at_most(f"host microseconds, {plan_name}", row["us"], 25)
    print_table(rows)


def benchmark_pruner(targets: PerformanceTargets) -> None:
    """Time pruning and full compilation, both from an empty cache. It needs no GPU."""
    target, x = TARGETS["sm_90"], torch.empty(0, dtype=torch.float16)
    args, times_by_fit = (x, x, x, _SIDE, _SIDE, _SIDE), {True: list[tuple[float, float]](), False: []}
    with tempfile.TemporaryDirectory() as cache_directory, triton.knobs.cache.scope(), use_virtual_driver(target):
        triton.knobs.cache.dir = cache_directory
        standard.matmul_ptr.warmup(*args, 16, 16, 16, grid=(1,))  # Excludes Triton's one-time initialization.
        for tile in [(128, 128, 64), (128, 256, 64), (256, 128, 128), (128, 128, 128), (64, 256, 128)]:
            for stage_count in (3, 4, 5, 6):
                call = (*args, *tile), {"num_stages": stage_count, "num_warps": 8}
                pruning_time = measure_wall_us(functools.partial(compute_resource_usage, standard.matmul_ptr, *call), 1)
                compile_time = measure_wall_us(
                    functools.partial(standard.matmul_ptr.warmup, *call[0], grid=(1,), **call[1]), 1
                )
                times_by_fit[
                    compute_resource_usage(standard.matmul_ptr, *call).shared_bytes <= target.shared_bytes
                ].append((pruning_time, compile_time))
    rows: list[dict[str, Any]] = []
    for fits, pairs in times_by_fit.items():
        pruning_time, compile_time = (statistics.mean(times) / 1e3 for times in zip(*pairs, strict=True))
        row = {"configurations": f"{len(pairs)} that {'fit' if fits else 'do not'}", "pruner ms": pruning_time}
        rows.append(row | {"full compilation ms": compile_time, "x cheaper": compile_time / pruning_time})
    print_table(rows)
    targets.check_at_least("times cheaper to drop a configuration than to compile it", rows[-1]["x cheaper"], 3)


def benchmark_compilation(targets: PerformanceTargets) -> None:
    """Time `precompile_matmul` from an empty cache, and then the first call at each of 100 random values of M."""
    rng, weight = random.Random(_SEED.value), torch.randn(_SIDE, _SIDE, device="cuda", dtype=torch.bfloat16)
    inputs = [weight[: round(_SIDE ** rng.random())] for _ in range(100)]
    compilations: list[None] = []
    with tempfile.TemporaryDirectory() as cache_directory, triton.knobs.cache.scope(), triton.knobs.compilation.scope():
        triton.knobs.cache.dir = cache_directory
        triton.knobs.compilation.listener = lambda **_: compilations.append(None)
        # No other part uses this activation, so none of the kernels is in memory.
        precompile_us = measure_wall_us(lambda: precompile_matmul(weight, weight.T, activation="silu"), 1)
        kernel_count = len(compilations)
        times = [measure_wall_us(functools.partial(matmul, x, weight.T, activation="silu"), 1) for x in inputs]
    row = {"kernels": kernel_count, "precompile s": precompile_us / 1e6, "later": len(compilations) - kernel_count}
    print_table([row | {"median first call ms": statistics.median(times) / 1e3, "slowest ms": max(times) / 1e3}])
    targets.check_at_most("kernels for one weight", len(compilations), 6)


def _draw_weight_shapes(max_m: int, multiple: int = 1) -> list[tuple[int, int, int]]:
    """Return three random (M, N, K) of projections. M is log-uniform, and K is one that cuBLAS can scale in blocks."""
    rng, projections = random.Random(_SEED.value), [(n, k) for n, k in _PROJECTIONS if k % 512 == 0]
    return [(round((max_m / multiple) ** rng.random()) * multiple, *rng.choice(projections)) for _ in range(3)]


def main(_: Sequence[str]) -> int:
    parts: dict[str, Callable[[PerformanceTargets], None]] = {
        "layouts": benchmark_layouts,
        "stages": benchmark_stages,
        "shapes": benchmark_shapes,
        "fusion": benchmark_fusion,
        "4bit": functools.partial(matmul_formats.benchmark_4bit, shapes=_draw_weight_shapes(64)),
        "fp8": functools.partial(matmul_formats.benchmark_fp8, shapes=_draw_weight_shapes(4096, multiple=4)),
        "fp32": functools.partial(matmul_formats.benchmark_fp32, shapes=_draw_weight_shapes(4096)[:1]),
        "compilation": benchmark_compilation,
        "host": benchmark_host_time,
    }
    parts["pruner"], targets = benchmark_pruner, PerformanceTargets()
    if unknown := set(_PARTS.value) - set(parts):
        raise app.UsageError(f"--parts takes {', '.join(parts)}, and not {', '.join(unknown)}")
    if _PARTS.value != ["pruner"]:
        require_gpu()
        torch.cuda.set_stream(torch.cuda.Stream())  # Graphs cannot be captured on the default stream.
    for part in _PARTS.value:
        parts[part](targets)
    return targets.report_results()


if __name__ == "__main__":
    app.run(main)
