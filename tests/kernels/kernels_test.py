"""Runs each kernel with configurations that cover all its code paths, on the executor and under every sanitizer."""

import re

import pytest
import torch

import tritonkit
from tritonkit.kernels.matmul.config import Config, get_capacity
from tritonkit.kernels.matmul.config_selection import Options
from tritonkit.kernels.matmul.execution import get_prepared_call, multiply
from tritonkit.tests.kernels.products import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    assert_matmul_close,
    assert_shared_memory_is_exact,
    make_operands,
    make_small_target,
    run_on_executor,
    skip_unless_gpu_supports,
    use_fp32_precision,
)

CASES = {
    "hopper": ("sm_90", BF16, "NN", (300, 520, 200), None, Config("hopper", 128, 128, 64, 0)),
    "deferred": ("sm_90", FP16, "TT", (272, 296, 520), "gelu", Config("hopper", 128, 128, 64, 0, True, defer=True)),
    "narrow, split": (
        "sm_90",
        BF16,
        "NT",
        (300, 200, 400),
        "relu",
        Config("hopper", 64, 96, 64, 0, splits=2, defer=True),
    ),
    "narrow, N-major": ("sm_90", BF16, "TN", (72, 200, 72), None, Config("hopper", 64, 160, 64, 0)),
    "narrow by 16": (
        "sm_90",
        BF16,
        "NT",
        (150, 264, 264),
        "relu",
        Config("hopper", 64, 80, 64, 0, True, splits=2, placement="paired"),
    ),
    "left multicast": ("sm_90", BF16, "NN", (136, 312, 840), "gelu", Config("hopper", 64, 64, 64, 3, multicast="left")),
    "right multicast": (
        "sm_90",
        FP32,
        "NT",
        (200, 200, 260),
        None,
        Config("hopper", 128, 96, 32, 0, splits=2, multicast="right"),
    ),
    "both multicast": (
        "sm_90",
        BF16,
        "NT",
        (280, 328, 520),
        "relu",
        Config("hopper", 128, 104, 64, 0, True, defer=True, multicast="both"),
    ),
    "tall": ("sm_90", BF16, "NT", (330, 520, 200), "gelu", Config("hopper", 256, 144, 64, 0, True, splits=2)),
    "uneven": (
        "sm_90",
        BF16,
        "NN",
        (330, 520, 200),
        "relu",
        Config("hopper", 192, 168, 64, 0, True, splits=2, multicast="left"),
    ),
    "uneven, N-major": ("sm_90", BF16, "NN", (340, 200, 72), None, Config("hopper", 192, 160, 64, 0)),
    "dynamic, deferred": (
        "sm_90",
        BF16,
        "NT",
        (430, 392, 520),
        "relu",
        Config("hopper", 128, 80, 64, 0, True, defer=True, is_dynamic=True),
    ),
    "dynamic, split": (
        "sm_90",
        BF16,
        "NN",
        (72, 456, 200),
        None,
        Config("hopper", 64, 160, 64, 0, splits=2, multicast="right", is_dynamic=True),
    ),
    "skinny": ("sm_90", BF16, "NT", (3, 72, 1000), "silu", Config("hopper", 64, 16, 256, 0, True, splits=3)),
    "packed": ("sm_90", BF16, "TT", (67, 133, 71), "gelu_tanh", Config("hopper", 64, 64, 64, 0, False, True, True)),
    "packed in vectors": ("sm_90", BF16, "NT", (72, 72, 136), None, Config("hopper", 64, 64, 64, 0, False, True, True)),
    "tf32": ("sm_90", FP32, "NT", (100, 72, 100), None, Config("hopper", 64, 64, 32, 0)),
    "tf32 in registers": (
        "sm_90",
        FP32,
        "NN",
        (100, 300, 100),
        "gelu",
        Config("hopper", 128, 64, 32, 0, True, splits=2),
    ),
    "tf32 packed": (
        "sm_90",
        FP32,
        "TN",
        (100, 72, 100),
        None,
        Config("hopper", 64, 64, 32, 0, pack_b=True, placement="ordered"),
    ),
    "fp8": ("sm_90", E4M3, "NT", (100, 200, 272), None, Config("hopper", 64, 96, 128, 0)),
    "fp8 in registers": ("sm_90", E5M2, "TT", (112, 64, 272), None, Config("hopper", 64, 64, 128, 0)),
    "blackwell": ("sm_100", BF16, "TN", (400, 1000, 136), "gelu", Config("blackwell", 128, 256, 64, 0)),
    "blackwell tf32": ("sm_100", FP32, "NT", (300, 520, 72), None, Config("blackwell", 128, 64, 32, 0, True)),
    "converted": ("sm_100", FP32, "TN", (300, 360, 300), "relu", Config("blackwell", 128, 128, 32, 0, splits=2)),
    "blackwell fp8": ("sm_100", E4M3, "NN", (30, 272, 272), "silu", Config("blackwell", 128, 32, 128, 0, True)),
    "ampere": ("sm_86", FP16, "NN", (200, 136, 200), "gelu", Config("portable", 128, 128, 32, 0)),
    "ampere tf32": ("sm_80", FP32, "TT", (72, 72, 72), None, Config("portable", 64, 64, 16, 0)),
    "ada fp8": ("sm_89", E4M3, "NT", (72, 72, 144), None, Config("portable", 64, 64, 64, 0)),
    "unaligned": ("sm_120", BF16, "TT", (13, 53, 321), "relu", Config("portable", 16, 64, 64, 0, splits=2)),
}


def make_arguments(name, device):
    _, dtype, layout, (m, n, k), activation, _ = CASES[name]
    torch.manual_seed(0)
    bias = torch.randn(n, device=device).to(BF16 if dtype.itemsize == 1 else dtype) if activation else None
    return *make_operands(m, n, k, dtype, layout, device), bias, activation


@pytest.mark.parametrize("name", CASES)
def test_config_on_executor(name):
    target, *_, config = CASES[name]
    args, options = make_arguments(name, "cpu"), Options(config=config)
    with use_fp32_precision("tf32"), run_on_executor(make_small_target(target)) as report:
        assert_matmul_close(multiply(*args, options=options), *args)
        assert_shared_memory_is_exact(*args, options=options)
        call = get_prepared_call(*args, options=options)
    assert report.launches == 1 + (config.splits > 1) + (config.pack_a or config.pack_b)
    if config.family == "hopper":
        widths = set(re.findall(r"\.m64n(\d+)k", call.plan.matmul_launch.compiled.asm["ptx"]))
        assert widths == {str(get_capacity(call.descriptor.problem, config))}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_config_on_gpu(name):
    skip_unless_gpu_supports(config := CASES[name][-1])
    args = make_arguments(name, "cuda")
    with use_fp32_precision("tf32"):
        unchecked_result = multiply(*args, options=Options(config=config))
        assert_matmul_close(unchecked_result, *args)
    with use_fp32_precision("tf32"), tritonkit.check() as report:
        assert torch.equal(multiply(*args, options=Options(config=config)), unchecked_result)
    assert (report.findings, report.unchecked) == ([], [])
