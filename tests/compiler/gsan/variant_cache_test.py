"""Tests that a warm disk cache spares a kernel's first launch its instrumentation and Triton's bindings."""

import functools
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.compat import mlir
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.gsan.gpu import device, variant_cache
from tritonkit.compiler.gsan.gpu.instrument import format_plan_key, instrument_kernel
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.options import Options
from tritonkit.compiler.gsan.plan import plan_instrumentation
from tritonkit.tests.support.capturing import capture_launch


@triton.jit
def scatter_doubled(out, indices, x):
    offsets = tl.arange(0, 128)
    tl.store(out + tl.load(indices + offsets), tl.load(x + offsets) * 2)


@pytest.fixture
def compile_afresh(tmp_path, monkeypatch):
    """Returns a function that compiles a variant as a new process would, and tells whether it instrumented it."""
    launch = capture_launch(lambda: scatter_doubled[(1,)](torch.zeros(128), torch.arange(128), torch.zeros(128)))
    monkeypatch.setattr(variant_cache, "limit_registers", mock.Mock())

    def compile_variant(options):
        launch.kernel = Kernel(launch.kernel.compiled)
        launch_info = LaunchInfo.from_launch(launch, options)
        arguments = launch_info.kernel_info, plan_instrumentation(launch_info, options)[0]
        instrument = mock.Mock(side_effect=functools.partial(instrument_kernel, *arguments))
        compiled, keys = variant_cache.get_compiled_variant(launch.kernel, format_plan_key(*arguments), instrument)
        return compiled, keys, instrument.called

    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path)
        yield compile_variant


def test_a_stored_variant_is_loaded_for_the_same_plan_only(compile_afresh):
    first, keys, was_instrumented = compile_afresh(Options())
    assert was_instrumented
    with mock.patch.object(mlir, "create_context", side_effect=AssertionError):
        second, stored_keys, was_instrumented = compile_afresh(Options())
    assert (second.kernel, stored_keys, was_instrumented) == (first.kernel, keys, False)
    assert compile_afresh(Options(check_values=False))[0].kernel != first.kernel


def test_a_deleted_variant_is_compiled_again(compile_afresh):
    first, keys, _ = compile_afresh(Options())
    shutil.rmtree(Path(next(iter(first.metadata_group.values()))).parent)
    second, stored_keys, was_instrumented = compile_afresh(Options())
    assert (second.hash, stored_keys, was_instrumented) == (first.hash, keys, True)


def test_a_stored_variant_needs_no_analysis_of_values(compile_afresh, monkeypatch):
    first, keys, _ = compile_afresh(Options())
    for name in (
        "nonfinite._get_checkpoints",
        "undefined._get_use_finder",
        "indices.get_offsets",
        "layouts.get_offsets",
    ):
        monkeypatch.delattr(f"tritonkit.compiler.gsan.checks.values.{name}")
    second, stored_keys, _ = compile_afresh(Options())
    assert (second.hash, stored_keys) == (first.hash, keys)


@pytest.mark.parametrize(("spill_count", "compilation_count"), [(36, 1), (37, 2)])
def test_a_variant_that_spills_is_compiled_again_with_all_registers(monkeypatch, spill_count, compilation_count):
    get_variant = mock.Mock(return_value=(mock.Mock(n_spills=spill_count), []))
    monkeypatch.setattr(device, "get_compiled_variant", get_variant)
    monkeypatch.setattr(device, "Variant", mock.Mock())
    device.CudaDevice(0).load_variant(mock.Mock(**{"compiled.n_spills": 4}), "plan", None)
    assert [call.args[3:] for call in get_variant.call_args_list] == [(), (255,)][:compilation_count]
