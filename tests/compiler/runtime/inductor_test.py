"""Tests with Inductor's real autotuner and launchers. Without a GPU, only its CUDA driver calls are mocked."""

import contextlib
import itertools
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch._dynamo import device_interface
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime import static_triton_launcher, triton_helpers, triton_heuristics
from triton.runtime import driver

import tritonkit
from tritonkit.compiler.analysis.integer.guarded_cache import GuardedCache
from tritonkit.compiler.compat.targets import get_target_by_name
from tritonkit.compiler.runtime.hooks.cuda_emulation import device
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver

SOURCE = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties

GPU = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)
SIGNATURE = {{"out_ptr0": "*fp32", "xnumel": "i32", "XBLOCK": "constexpr"}}

@triton_heuristics.pointwise(
    size_hints={{"x": 4096}},
    filename=__file__,
    triton_meta={{"signature": SIGNATURE, "device": GPU, "constants": {{}}, "configs": [{{}}]}},
    inductor_meta={{
        "grid_type": "Grid1D", "kernel_name": "triton_fill", "mutated_arg_names": [], "backend_hash": "",
        "autotune_pointwise": {is_tuned}, "autotune_local_cache": True, "autotune_remote_cache": False,
    }},
)
@triton.jit
def triton_fill(out_ptr0, xnumel, XBLOCK: tl.constexpr):
    index = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    tl.store(out_ptr0 + index, {value}, index < xnumel)
"""
_values = itertools.count(1)


@pytest.fixture
def native_launches(tmp_path, monkeypatch):
    """Yield a list that receives an entry for each launch that reaches Inductor's native launcher."""
    if torch.cuda.is_available():
        pytest.skip("the GPU tests below use the real driver")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    launches, tuner = [], triton_heuristics.CachingAutotuner
    handles = (1, 32, 0) if torch.__version__ < "2.12" else (1, 1, 32, 0)
    native = mock.Mock(_load_kernel=lambda *_: handles, _launch_kernel=lambda *_: launches.append(1))
    for owner, name, value in [
        (triton_helpers, "set_driver_to_gpu", lambda: None),
        (device_interface, "DeviceGuard", lambda *_: contextlib.nullcontext()),
        (tuner, "get_device_interface", lambda _: mock.Mock(get_raw_stream=lambda _: 0)),
        (tuner, "copy_args_to_cpu_if_needed", lambda *_: {}),
        (triton_heuristics.benchmarker, "benchmark", lambda fn, **_: len([fn() for _ in range(5)])),
        (static_triton_launcher.StaticallyLaunchedCudaKernel, "C_impl", native),
        (torch._C, "_FastCudaLauncher", lambda *_: lambda *_: launches.append(1)),
        (device, "emulate_compilation", lambda _: contextlib.nullcontext()),
    ]:
        monkeypatch.setattr(owner, name, value, raising=False)
    with config.patch(compile_threads=1):
        yield launches


def load_kernel(value, is_tuned=False):
    return AsyncCompile().triton("triton_fill", SOURCE.format(value=value, is_tuned=is_tuned))


@pytest.mark.parametrize("origin", ["inside", "before", "before and again", "other thread"])
def test_kernels_are_checked_wherever_they_were_compiled(native_launches, origin):
    value, out = next(_values), torch.zeros(4000)
    if "before" in origin:
        with use_virtual_driver(get_target_by_name("sm_90")):
            kernel = load_kernel(value)
        kernel.run(out, 4000, stream=0)
        native_launches.clear()
    with tritonkit.check(quiet=True) as report, ThreadPoolExecutor(1) as pool:
        if origin != "before":
            kernel = pool.submit(load_kernel, value).result() if origin == "other thread" else load_kernel(value)
        for _ in range(3):
            kernel.run(out, 4096, stream=0)
    assert (native_launches, report.launches, [error.count for error in report.errors]) == ([], 3, [3 * 96])
    assert (report.unchecked, out.unique().tolist()) == ([], [value])
    kernel.run(out, 4000, stream=0)
    assert native_launches == [1]


def test_a_launch_with_the_same_addresses_evaluates_no_guard_and_keeps_its_findings(native_launches):
    short, long = torch.zeros(4000), torch.zeros(4096)
    with tritonkit.check(quiet=True) as report:
        kernel = load_kernel(next(_values))
        for out in [short, long] * 2:
            kernel.run(out, 4096, stream=0)
        with mock.patch.object(GuardedCache, "find", autospec=True, side_effect=GuardedCache.find) as find:
            for out in long, short, long:
                kernel.run(out, 4096, stream=0)
    assert (find.call_count, report.launches, [error.count for error in report.errors]) == (0, 7, [3 * 96])


def test_each_candidate_is_checked_once_and_no_best_config_is_cached(native_launches, tmp_path):
    with tritonkit.check(quiet=True) as report:
        kernel = load_kernel(next(_values), is_tuned=True)
        candidate_count = len(kernel.launchers)
        kernel.run(torch.zeros(4096), 4096, stream=0)
    assert candidate_count > 1
    assert (native_launches, report.launches, list(tmp_path.rglob("*.best_config"))) == ([], candidate_count + 1, [])


def test_kernels_are_compiled_for_the_chosen_target(native_launches, cpu):
    with cpu.check("sm_80"):
        driver.set_active(object())  # As Inductor does before each compilation.
        load_kernel(next(_values)).run(torch.zeros(4096), 4096, stream=0)
    assert [launch.kernel.compiled.metadata.target.arch for launch in cpu.launches] == [80]


@pytest.mark.parametrize(("device_type", "has_cpp_wrapper"), [("cuda", True), ("cuda", False), ("cpu", True)])
def test_cpp_wrapper_is_reported_as_unchecked(device_type, has_cpp_wrapper, monkeypatch):
    monkeypatch.setattr(CompiledFxGraph, "__call__", lambda _, inputs: inputs)
    graph = types.SimpleNamespace(
        fx_kwargs={"cpp_wrapper": has_cpp_wrapper}, device_types={device_type}, current_callable=None
    )
    with tritonkit.check(quiet=True) as report:
        assert CompiledFxGraph.__call__(graph, [1]) == [1]
    assert len(report.unchecked) == (device_type == "cuda" and has_cpp_wrapper)


def normalize(x):
    return (x.softmax(1) + 1).sum(0)


@pytest.mark.gpu
@pytest.mark.parametrize("target", [None, "sm_80"])
def test_function_compiled_before_the_check_is_intercepted(gpu, target):
    torch._dynamo.reset()
    x, compiled = gpu.randn(100, 77), torch.compile(normalize, options={"compile_threads": 1})
    expected = compiled(x)
    with gpu.check_clean(target):
        torch.testing.assert_close(compiled(x), expected)
    assert {launch.kernel.compiled.metadata.target.arch for launch in gpu.launches} == ({80} if target else set())
    assert torch.equal(compiled(x), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", [lambda: tritonkit.check(quiet=True), tritonkit.profile], ids=["check", "profile"])
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_cuda_graph_modes_give_correct_results_under_a_tool(gpu, tool, mode):
    def run_layer(x, indices, weight):
        return torch.zeros_like(x).index_copy(0, indices, (x @ weight).relu()).softmax(1)

    torch._dynamo.reset()
    compiled, weight = torch.compile(run_layer, mode=mode), gpu.randn(64, 64, dtype=torch.half)
    with config.patch({"compile_threads": 1, "test_configs.max_mm_configs": 2}), tool():
        for _ in range(4):
            inputs = gpu.randn(32, 64, dtype=torch.half), torch.randperm(32, device="cuda"), weight
            torch.testing.assert_close(compiled(*inputs), run_layer(*inputs), atol=2e-2, rtol=2e-2)
