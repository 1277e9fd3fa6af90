"""A check has no lasting effect on Triton's classes, kernel caches or autotuning results."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner

import tritonkit
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.compat.targets import get_target_by_name
from tritonkit.compiler.runtime.variants import compile_variant
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.tests.support.backends import instrument_launch


def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def capture_global_state():
    owners = (CompiledKernel, Autotuner, CudaLauncher, torch.cuda, triton.knobs.runtime, triton.knobs.compilation)
    return [dict(vars(owner)) for owner in owners], driver._active, dict(os.environ), torch.Generator


@pytest.mark.parametrize("target", [None, "sm_80"])
def test_exit_restores_global_state(target):
    if torch.cuda.is_available():
        triton.jit(fill)[(1,)](torch.zeros(16, device="cuda"), 16)
    initial_state = capture_global_state()
    with pytest.raises(ZeroDivisionError), tritonkit.check(target) as report:
        triton.jit(fill)[(1,)](torch.zeros(16, device="cuda"), 16)
        raise ZeroDivisionError
    assert report.launches == 1
    assert capture_global_state() == initial_state
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("is_original_first", [True, False])
def test_variants_and_original_kernels_never_share_a_cache_entry(cpu, is_original_first):
    out = torch.zeros(16)

    def compile_original():  # A new JIT function has an empty in-memory cache, so this reads the disk cache.
        with use_virtual_driver(get_target_by_name("sm_90")):
            return triton.jit(fill).warmup(out, 16, grid=(1,))

    first_compiled = compile_original() if is_original_first else None
    function = triton.jit(fill)
    with cpu.check():
        launched = function[(1,)](out, 16)
    variants = [compile_variant(Kernel(launched), instrument_launch(cpu.launches[0])[0]) for _ in ("cold", "warm")]
    with use_virtual_driver(get_target_by_name("sm_90")):
        in_memory = function.warmup(out, 16, grid=(1,))
    for kernel in filter(None, [first_compiled, launched, in_memory, compile_original()]):
        assert "// bounds" not in kernel.asm["ptx"]
        assert all("// bounds" in variant.asm["ptx"] and variant.hash != kernel.hash for variant in variants)


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["OCOC", "COCO"])
def test_checked_and_original_launches_alternate(gpu, order):
    functions = [triton.jit(fill)] * 2 + [triton.jit(fill)] * 2
    for function, step in zip(functions, order, strict=True):
        storage = gpu.zeros(128)
        out = storage[:16]
        if step == "O":  # Original or checked.
            function[(2,)](out, 16)
        else:
            with gpu.check() as report:
                function[(2,)](out, 16)
            assert len(report.errors) == 1
        assert storage.sum() == 32


def create_tuned_kernel(cache_results=False):
    configs = [triton.Config({"BLOCK": block}) for block in (16, 32, 128)]
    return triton.autotune(configs, key=[], cache_results=cache_results)(triton.jit(fill))


def test_each_candidate_is_checked_once(backend):
    kernel, out = create_tuned_kernel(), backend.zeros(128)
    with backend.check_clean() as report:
        kernel[lambda meta: (128 // meta["BLOCK"],)](out)
        kernel[lambda meta: (128 // meta["BLOCK"],)](out)
    assert (report.launches, out.sum()) == (3 + 2, 128)
    assert len(kernel.cache) == (backend.device == "cuda")  # Only measured timings are cached.


@pytest.mark.parametrize("size", [128, 64], ids=["clean", "one candidate is out of bounds"])
def test_only_measured_timings_are_cached_on_disk(backend, cache_directory, size):
    kernel = create_tuned_kernel(cache_results=True)
    with backend.check() as report:
        kernel[lambda meta: (triton.cdiv(size, meta["BLOCK"]),)](backend.zeros(size))
    is_timed = backend.device == "cuda" and size == 128
    assert len(report.errors) == (size == 64)
    assert len(list(cache_directory.glob("*/*.autotune.json"))) == len(kernel.cache) == is_timed


def test_report_names_the_file_that_ran_not_the_one_first_compiled(tmp_path):
    first, second = tmp_path / "first.py", tmp_path / "second.py"
    first.write_text(
        "import torch, triton, triton.language as tl\n@triton.jit\ndef overrun(x):\n    tl.store(x + 9, 1)\n"
        "overrun[(1,)](torch.zeros(4, device='cuda'))\n"
    )
    shutil.copy(first, second)
    for script in (first, second):
        result = subprocess.run([sys.executable, "-m", "tritonkit", "check", script], capture_output=True, text=True)
        assert f"{script}:4" in result.stderr
