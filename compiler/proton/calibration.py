"""Measures a GPU: the cost of a clock reading, its memory bandwidth and the throughput of its tensor cores."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.performance.hardware import Hardware, get_nominal_hardware
from tritonkit.compiler.proton.options import Options
from tritonkit.compiler.proton.placement import insert_scope
from tritonkit.compiler.proton.preparation import PreparedKernel
from tritonkit.compiler.proton.recording import record_launch
from tritonkit.compiler.proton.totals import ProbeCost, Totals
from tritonkit.compiler.runtime.device import get_current_target
from tritonkit.compiler.runtime.hooks.launch import bypass_interception

_ITERATION_COUNT = 2048
_SCOPE_COUNT = 4
_COPY_BYTES, _MATMUL_SIZE, _TIMED_RUN_COUNT = 512 << 20, 4096, 8


@triton.jit(do_not_specialize=["iteration_count"])  # type: ignore[untyped-decorator]
def _idle(out: tl.tensor, iteration_count: tl.tensor) -> None:
    for iteration in range(iteration_count):
        tl.store(out, iteration, mask=iteration_count < 0)


@functools.cache
def measure_probe_cost(device_index: int) -> ProbeCost:
    """Return the probe cost on `device_index`, which must be the current device."""
    args = (torch.zeros(1, dtype=torch.int32, device=f"cuda:{device_index}"), _ITERATION_COUNT)
    with bypass_interception():
        kernel = Kernel(_idle[(1,)](*args, num_warps=1))
    module = kernel.read_module()
    loop = next(op for op in module.top.walk() if op.has_trait(Trait.FOR))
    for index in range(_SCOPE_COUNT):
        insert_scope(f"repeated {index}", loop.get_body().ops[-1], loop.get_body().ops[-1], loop.location)
        insert_scope(f"once {index}", loop, loop, loop.location)
    prepared_kernel = PreparedKernel(kernel, module, merge_points=False)
    launch = Launch(kernel, (1, 1, 1), torch.cuda.current_stream().cuda_stream, (None, None, None), args)
    rows = [record_launch(launch, prepared_kernel, Options()) for _ in ("cold", "warm")][-1].rows
    totals = Totals(prepared_kernel.schema, ProbeCost(0, 0, 0), rows.device)
    totals.add_rows(rows, launch.stream)
    (root_scope, *scopes), counts = totals.read_results()

    def get_median_cycles(prefix: str) -> float:
        return sorted(scope.cycles / scope.calls for scope in scopes if scope.name.startswith(prefix))[
            _SCOPE_COUNT // 2
        ]

    return ProbeCost(
        get_median_cycles("once"), get_median_cycles("repeated"), root_scope.cycles / counts["nanoseconds"]
    )


def _measure_best_seconds(action: Callable[[], object]) -> float:
    """Return the shortest GPU time of several consecutive runs of `action`."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_RUN_COUNT + 1)]
    for event in events:
        action()
        event.record()
    events[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / 1e3


@functools.cache
def measure_hardware(device_index: int) -> Hardware:
    """Return the rates of `device_index`, or its nominal ones if too little of its memory is free to measure them."""
    with torch.cuda.device(device_index), torch.autocast("cuda", enabled=False):
        nominal = get_nominal_hardware(get_current_target())
        try:
            source, destination = torch.empty((2, _COPY_BYTES // 2), dtype=torch.float16, device="cuda")
            # Random operands draw the power of real ones. A private generator leaves the script's seed alone.
            a, b, c = source[: 3 * _MATMUL_SIZE**2].view(3, _MATMUL_SIZE, -1).normal_(generator=torch.Generator("cuda"))
            bandwidth = 2 * _COPY_BYTES / _measure_best_seconds(lambda: torch.neg(source, out=destination))
            throughput = 2 * _MATMUL_SIZE**3 / _measure_best_seconds(lambda: torch.mm(a, b, out=c))
        except RuntimeError:  # Out of memory, in torch's allocator or in cuBLAS.
            return nominal
    return dataclasses.replace(nominal, memory_bandwidth=bandwidth, tensor_throughput=throughput, is_measured=True)
