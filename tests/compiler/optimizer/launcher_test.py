"""When `optimize` runs a variant: after its compilation in the worker, and only if it was measured to be faster."""

import contextlib
import functools
import gc
import random
import subprocess
import sys
import time
import types
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.optimizer import timing, worker
from tritonkit.compiler.optimizer.gains import MeasuredListing, format_gains
from tritonkit.compiler.optimizer.handler import OptimizingHandler, optimize_launches
from tritonkit.compiler.optimizer.options import Options, Policy
from tritonkit.compiler.runtime.hooks.launch import get_kernel
from tritonkit.compiler.runtime.virtual_driver import VirtualDriver, use_virtual_driver

ONLY_ALIGNMENT = Options(launch_facts=False, interior_tiles=False)


def copy_rows(x, out, n, BLOCK: tl.constexpr = 2048):
    offsets, mask = tl.program_id(0) * n + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < n
    tl.store(out + offsets, tl.load(x + offsets, mask), mask)


def copy_nested(tensors, descriptor, n):
    i = tl.arange(0, 128)
    tl.store(tensors[1] + i, tl.load(tensors[0] + i, i < n) + descriptor.load([0]), i < n)


class FakeGpu:
    """Records the hash of each launched binary. A launch of the first one takes 1 ms, and any other `variant_time`."""

    def __init__(self, monkeypatch):
        self.hashes, self.variant_time, self.timed_count, self.is_idle = [], 0.5, 0, True
        self.kernel, self.x, self.out = triton.jit(copy_rows), torch.ones(8), torch.ones(8)
        monkeypatch.setattr(VirtualDriver, "launcher_cls", lambda _, __, data: lambda *_: self.hashes.append(data.hash))
        monkeypatch.setattr(timing, "time_launch", self.time_launch)

    def time_launch(self, launch):
        launch()
        self.timed_count += 1
        duration = 1 if self.hashes[-1] == self.hashes[0] else self.variant_time
        return types.SimpleNamespace(is_complete=lambda: self.is_idle, get_duration=lambda: duration)

    def runs_variant(self, n=1000, program_count=2, out=None):
        plain = self.kernel[(program_count,)](self.x, self.out if out is None else out, n)
        return self.hashes[-1] != plain.hash

    @contextlib.contextmanager
    def optimize(self, options=ONLY_ALIGNMENT, **policy):
        with optimize_launches(OptimizingHandler(options, Policy(**policy), launchers := [])):
            yield launchers


@pytest.fixture
def fake_gpu(monkeypatch):
    with use_virtual_driver(TARGETS["sm_90"]):
        gpu = FakeGpu(monkeypatch)
        gpu.runs_variant()
        yield gpu


@pytest.mark.parametrize(("variant_time", "is_kept"), [(0.5, True), (0.95, True), (1, False), (1.1, False)])
def test_only_a_faster_variant_is_kept_and_no_launch_is_repeated(fake_gpu, variant_time, is_kept):
    fake_gpu.variant_time = variant_time
    with fake_gpu.optimize(background=False) as launchers:
        results = [fake_gpu.runs_variant() for _ in range(30)]
        launchers[0].add_to_listing(listing := MeasuredListing())
    assert set(results[10:]) == {is_kept} and len(fake_gpu.hashes) == 31 and fake_gpu.timed_count <= 10
    assert f"{1 / variant_time:.2f}x, ran {sum(results)} launches" in format_gains(listing)


def test_each_size_class_is_timed_separately(fake_gpu):
    with fake_gpu.optimize(background=False):
        assert [fake_gpu.runs_variant() for _ in range(8)][-1] and fake_gpu.runs_variant(n=1004)
        fake_gpu.variant_time = 2
        assert not [fake_gpu.runs_variant(program_count=1000) for _ in range(8)][-1]
        assert fake_gpu.runs_variant()


def test_the_host_neither_waits_for_a_busy_gpu_nor_keeps_timing(fake_gpu):
    fake_gpu.is_idle = False
    with fake_gpu.optimize(background=False):
        assert not any([fake_gpu.runs_variant() for _ in range(40)][16:]) and fake_gpu.timed_count == 16
        fake_gpu.is_idle = True
        assert fake_gpu.runs_variant()


@pytest.mark.parametrize(("variant_time", "minimum", "maximum"), [(0.5, 95, 100), (1.1, 0, 3)])
def test_sizes_that_never_repeat_are_compared(monkeypatch, variant_time, minimum, maximum):
    generator, accepted_count = random.Random(0), 0
    monkeypatch.setattr(timing, "relax_capture_mode", contextlib.nullcontext)
    monkeypatch.setattr(
        timing, "time_launch", lambda run: types.SimpleNamespace(is_complete=lambda: 1, get_duration=run)
    )
    for _ in range(100):
        comparison = timing.SpeedComparison()
        while comparison.is_faster is None:
            duration = generator.uniform(1, 2)
            comparison.run_launch(
                duration, 1, functools.partial(float, duration), functools.partial(float, duration * variant_time)
            )
            comparison.collect_results()
        accepted_count += comparison.is_faster
    assert minimum <= accepted_count <= maximum


def test_cached_decisions_notice_sizes_alignment_and_aliasing(fake_gpu):
    with fake_gpu.optimize(background=False, measure=False):
        cases = [
            {},
            {"n": 1001},
            {"n": 1002},
            {"out": fake_gpu.x},
            {"out": fake_gpu.out[1:]},
            {"out": fake_gpu.out[2:]},
        ]
        for case in cases * 3:
            fake_gpu.runs_variant(**case)
    assert len(set(fake_gpu.hashes[1:7])) == len(cases) and fake_gpu.hashes[1:] == fake_gpu.hashes[1:7] * 3


def test_the_plain_kernel_runs_while_the_worker_compiles(fake_gpu):
    with fake_gpu.optimize(measure=False) as launchers:
        out = torch.ones(8)
        assert not fake_gpu.runs_variant(out=out)
        reference, out = weakref.ref(out), None
        gc.collect()
        assert reference() is None
        launchers[0].wait_for_compilation()
        assert fake_gpu.runs_variant() and not fake_gpu.runs_variant(n=1001)
    with fake_gpu.optimize(background=False, measure=False):
        fake_gpu.runs_variant()
    assert fake_gpu.hashes[-1] == fake_gpu.hashes[2]


def test_the_worker_accepts_tuples_and_descriptors(fake_gpu):
    x = torch.ones(128)
    launch = functools.partial(triton.jit(copy_nested)[(1,)], (x, x.clone()), TensorDescriptor.from_tensor(x, [128]))
    with fake_gpu.optimize(Options(interior_tiles=False), measure=False) as launchers:
        plain = launch(128)
        launchers[0].wait_for_compilation()
        launch(128), launch(112)
    assert [each == plain.hash for each in fake_gpu.hashes[1:]] == [True, False, True]


def test_a_crash_of_the_worker_leaves_the_plain_kernel(fake_gpu, monkeypatch):
    monkeypatch.setattr(worker, "_get_worker", worker._Worker)
    monkeypatch.setattr(worker, "_WORKER_SCRIPT", "raise SystemExit(1)")
    with fake_gpu.optimize() as launchers:
        fake_gpu.runs_variant()
        launchers[0].wait_for_compilation()
        assert not fake_gpu.runs_variant() and "process failed" in launchers[0].failure


def test_a_variant_outlives_its_launcher(fake_gpu):
    with fake_gpu.optimize(background=False, measure=False) as launchers:
        fake_gpu.runs_variant()
    variant = weakref.ref(launchers.pop().binaries[fake_gpu.hashes[-1]].compiled)
    get_kernel.cache_clear()
    del fake_gpu.kernel._tritonkit_dispatcher, fake_gpu.kernel._tritonkit_dispatchers
    gc.collect()
    assert variant() is not None


def test_a_tensor_without_a_storage_may_alias(fake_gpu):
    class OpaqueTensor(torch.Tensor):
        def untyped_storage(self):
            raise RuntimeError("no storage")

    with fake_gpu.optimize(background=False, measure=False):
        for out in (fake_gpu.out, fake_gpu.x, fake_gpu.out.as_subclass(OpaqueTensor)):
            fake_gpu.runs_variant(out=out)
    assert fake_gpu.hashes[1] != fake_gpu.hashes[2] == fake_gpu.hashes[3]


_EXITING_SCRIPT = """
import atexit, pathlib, socket
from tritonkit.tests.compiler.optimizer import launcher_test as test

socket.setdefaulttimeout(0.01)
test.worker._WORKER_SCRIPT = "print('a banner', flush=True); " + test.worker._WORKER_SCRIPT
with test.use_virtual_driver(test.TARGETS["sm_90"]):
    gpu = test.FakeGpu(test.pytest.MonkeyPatch())
    with gpu.optimize(measure=False) as launchers:
        for n in (1000, 1002):
            gpu.runs_variant(n)
            launchers[0].wait_for_compilation()
            atexit._run_exitfuncs()
        print(launchers[0].failure, gpu.runs_variant(1002))
        gpu.runs_variant(out=gpu.x)
        print(*(path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/children")))
"""


def test_the_worker_outlives_exit_handlers_but_not_the_program():
    result = subprocess.run([sys.executable, "-c", _EXITING_SCRIPT], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    failure, runs_variant, worker_pid = result.stdout.split()
    assert (failure, runs_variant) == ("None", "True")
    deadline = time.monotonic() + 60
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        while Path(f"/proc/{worker_pid}/cmdline").read_bytes():  # That of a zombie is empty.
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_only_the_tuned_configuration_is_optimized(fake_gpu):
    configs, benchmark = [triton.Config({"BLOCK": block}) for block in (2048, 1024)], mock.Mock()
    benchmark.side_effect = lambda call, quantiles: [call() or benchmark.call_count] * 3
    with fake_gpu.optimize(background=False) as launchers:
        triton.autotune(configs, ["n"], do_bench=benchmark)(fake_gpu.kernel)[(2,)](fake_gpu.x, fake_gpu.out, 1000)
    assert [len(launcher.binaries) for launcher in launchers] == [2, 1]


@pytest.mark.gpu
def test_timing_on_a_gpu_runs_each_launch_once():
    @triton.jit
    def increment(x, n):
        i = tl.program_id(0) * 2048 + tl.arange(0, 2048)
        tl.store(x + i, tl.load(x + i, i < n) + 1, i < n)

    x, graph = torch.zeros((1 << 20) + 8, dtype=torch.int16, device="cuda"), torch.cuda.CUDAGraph()
    launch = functools.partial(increment[(triton.cdiv(len(x), 2048),)], x, len(x))
    with optimize_launches(OptimizingHandler(Options(), Policy(), launchers := [])):
        launch()
        launchers[0].wait_for_compilation()
        launch(), launch()
        with torch.cuda.graph(graph):
            launch()
        graph.replay()
        for _ in range(60):
            launch()
            torch.cuda.synchronize()
    (comparison,) = list(launchers[0].binaries.values())[1].comparisons.values()
    assert comparison.is_faster is not None and (x == 64).all()
