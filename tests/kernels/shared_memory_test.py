"""Tests the shared memory model against the compiler, and the configuration selection that uses it."""

import dataclasses
import itertools
import random

import pytest
import torch

from tritonkit.compiler.compat.resource_usage import compute_resource_usage
from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.errors import UnsupportedSetup
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.kernels.matmul.config import Config, Scaling, WeightEncoding, build_kernel_spec
from tritonkit.kernels.matmul.config_selection import Options, enumerate_configs, find_rejection_reason, select_config
from tritonkit.kernels.matmul.errors import InvalidConfig
from tritonkit.kernels.matmul.matrices import MatrixBatch
from tritonkit.kernels.matmul.plan import LaunchBuilder
from tritonkit.kernels.matmul.shared_memory import compute_max_stages, compute_shared_memory
from tritonkit.tests.kernels.products import BF16, E4M3, FP16, FP32, LAYOUTS, describe_matmul

CATEGORIES = list(itertools.product(["sm_90", "sm_100"], [BF16, FP16, FP32, E4M3], LAYOUTS))
CONFIGS_PER_CATEGORY = 10
SMALL_HOPPER = dataclasses.replace(TARGETS["sm_90"], shared_bytes=TARGETS["sm_89"].shared_bytes)
SMALL_BLACKWELL = dataclasses.replace(TARGETS["sm_100"], shared_bytes=TARGETS["sm_89"].shared_bytes)


def generate_random_configs(target, dtype, layout):
    """Yield (matmul, config) pairs with distinct kernel specs and random stage counts."""
    rng, seen = random.Random(f"{target.name} {dtype} {layout}"), set()
    while len(seen) < CONFIGS_PER_CATEGORY:
        sizes = rng.choice([(4096, 4096, 4096), (48, 1024, 8192), (2320, 2048, 1024)])
        matmul = describe_matmul(*sizes, dtype, layout, rng.choice([None, None, FP32]), bias=rng.choice([None, FP32]))
        config = rng.choice(list(enumerate_configs(matmul.problem, target)))
        config = config._replace(stages=rng.randint(2, compute_max_stages(matmul.problem, config, target) + 1))
        if (spec := build_kernel_spec(matmul.problem, config)) not in seen:
            seen.add(spec)
            yield matmul, config


def test_at_least_300_configs_are_compared():
    assert len(CATEGORIES) * CONFIGS_PER_CATEGORY >= 300


@pytest.mark.parametrize(("name", "dtype", "layout"), CATEGORIES, ids=str)
def test_model_matches_compiler(name, dtype, layout):
    """Compilation stops once Triton has set `metadata.shared`. kernels_test.py compares fully compiled kernels."""
    with use_virtual_driver(target := TARGETS[name]):
        for matmul, config in generate_random_configs(target, dtype, layout):
            usage = compute_resource_usage(*LaunchBuilder(matmul, config, target).get_matmul_call(), {})
            assert compute_shared_memory(matmul.problem, config).total == usage.shared_bytes, config
            assert usage.tensor_memory_columns <= 512


SCALES = MatrixBatch((1, 4096, 32), (0, 1, 4096), FP32)
WORDS = MatrixBatch((1, 4096, 1024), (0, 1024, 1), torch.int16)
FORMATS = {
    "row scales": (E4M3, {"scaling": Scaling(), "scale_a": SCALES, "scale_b": SCALES}),
    "block scales": (E4M3, {"scaling": Scaling(1, 128, True), "scale_a": SCALES, "scale_b": SCALES}),
    "int4": (
        BF16,
        {"b": WORDS, "encoding": WeightEncoding("int4", 128), "scale_b": SCALES._replace(dtype=torch.int32)},
    ),
    "mxfp4": (
        FP16,
        {"b": WORDS, "encoding": WeightEncoding("mxfp4", 32), "scale_b": SCALES._replace(dtype=torch.uint8)},
    ),
    "dense": (BF16, {}),
    "planes": (FP32, {"tf32": False}),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("name", "config_count"), [("sm_90", 6), ("sm_100", 2)])
def test_model_matches_compiler_for_format(name, config_count, format):
    rng, (dtype, fields) = random.Random(format), FORMATS[format]
    with use_virtual_driver(target := TARGETS[name]):
        for _ in range(config_count):
            matmul = describe_matmul(4096, 4096, 4096, dtype, bias=rng.choice([None, FP32]))._replace(**fields)
            config = rng.choice(list(enumerate_configs(matmul.problem, target, is_dynamic=rng.random() < 0.7)))
            config = config._replace(stages=rng.randint(3, 12))
            usage = compute_resource_usage(*LaunchBuilder(matmul, config, target).get_matmul_call(), {})
            assert compute_shared_memory(matmul.problem, config).total == usage.shared_bytes, config


@pytest.mark.parametrize("swap", [False, True])
def test_model_pads_a_staging_buffer_that_follows_larger_scale_buffers(swap):
    dtype, fields = FORMATS["block scales"]
    matmul, config = describe_matmul(64, 64, 4096, dtype)._replace(**fields), Config("hopper", 64, 16, 128, 11, swap)
    with use_virtual_driver(target := TARGETS["sm_90"]):
        usage = compute_resource_usage(*LaunchBuilder(matmul, config, target).get_matmul_call(), {})
    assert compute_shared_memory(matmul.problem, config).total == usage.shared_bytes


@pytest.mark.parametrize(
    "target", [*(t for t in TARGETS.values() if not t.is_amd), SMALL_HOPPER, SMALL_BLACKWELL], ids=lambda t: t.name
)
def test_every_selected_config_is_valid(target):
    rng = random.Random(0)
    for _ in range(60):
        sizes = [int(2 ** rng.uniform(0, 15)) * rng.choice([1, 16]) for _ in "mnk"]
        dtype = rng.choice([BF16, FP32, E4M3][: 2 + (target.capability >= 89)])
        fields = {"tf32": dtype == FP32 and rng.random() < 0.7, "bias": rng.choice([None, FP32])}
        problem = describe_matmul(*sizes, dtype, rng.choice(LAYOUTS), **fields).problem
        options = Options(exact_shared_memory=rng.random() < 0.8, limits_kernel_count=rng.random() < 0.1)
        assert find_rejection_reason(problem, select_config(problem, target, options), target) is None


def test_selected_config_has_max_stage_count():
    problem = describe_matmul(4096, 4096, 4096).problem
    for target in (TARGETS["sm_90"], TARGETS["sm_100"], SMALL_HOPPER):
        config = select_config(problem, target)
        assert compute_shared_memory(problem, config._replace(stages=config.stages + 1)).total > target.shared_bytes


@pytest.mark.parametrize(
    ("dtype", "layout", "config", "reason"),
    [
        (BF16, "NT", Config("hopper", 128, 256, 64, 5), "needs 262,... bytes of shared memory"),
        (BF16, "NT", Config("blackwell", 128, 256, 64, 3), "cannot compute it on sm_90"),
        (BF16, "NT", Config("hopper", 128, 204, 64, 3), "no such tile"),
        (FP32, "NN", Config("hopper", 128, 256, 32, 3), "right operand K-major"),
        (BF16, "NT", Config("hopper", 128, 256, 64, 3, defer=True, splits=4), "fewer steps than deferred chunks"),
    ],
)
def test_invalid_explicit_config_raises(dtype, layout, config, reason):
    with pytest.raises(InvalidConfig, match=reason):
        select_config(describe_matmul(512, 512, 512, dtype, layout).problem, TARGETS["sm_90"], Options(config=config))


@pytest.mark.parametrize(("name", "dtype", "message"), [("sm_86", E4M3, "fp8 needs sm_89"), ("gfx942", BF16, "NVIDIA")])
def test_unsupported_hardware_raises(name, dtype, message):
    with pytest.raises(UnsupportedSetup, match=message):
        select_config(describe_matmul(64, 64, 64, dtype).problem, TARGETS[name])
