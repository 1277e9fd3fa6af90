"""`tritonkit.prune_oversized` removes exactly the configurations for which Triton would raise `OutOfResources`."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.tools.tensor_descriptor import TensorDescriptor

import tritonkit
from tritonkit.compiler.compat.resource_usage import compute_resource_usage
from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.tests.kernels.products import assert_matmul_close, run_on_executor


@triton.jit
def matmul(a, b, c, K, M: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr):
    tl.static_assert(M <= 256)
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, DEPTH)
    m, n = m.to(tl.int64), n.to(tl.int64)
    acc = tl.zeros((M, N), tl.float32)
    for start in range(0, K, DEPTH):
        acc = tl.dot(tl.load(a + m * K + start + k[None, :]), tl.load(b + n * K + start + k[:, None]), acc)
    tl.store(c + m * N + n, acc.to(tl.float16))


def make_arguments():
    return torch.randn(64, 512).half(), torch.randn(64, 512).half(), torch.zeros(64, 64).half(), 512


def autotune_with_pruning(kernel, configs, **kwargs):
    return tritonkit.prune_oversized(triton.autotune(configs, [], do_bench=lambda *_, **__: [1] * 3, **kwargs)(kernel))


def make_configs(*stage_counts, **fields):
    return [
        triton.Config({"M": 64, "N": 64, "DEPTH": 128} | fields, num_stages=stage_count) for stage_count in stage_counts
    ]


def get_remaining_stage_counts(kernel, *args, **kwargs):
    kernel.nargs = dict(zip(kernel.arg_names, args, strict=False))
    return [config.num_stages for config in kernel.prune_configs(kwargs)]


@pytest.mark.parametrize("name", ["sm_86", "sm_90", "sm_100"])
def test_pruning_agrees_with_full_compilation(name):
    configs, target = make_configs(2, 4, 5, 7, 8), TARGETS[name]
    with use_virtual_driver(target):
        full_metadata = [
            matmul.warmup(*make_arguments(), grid=(1,), **config.all_kwargs()).metadata for config in configs
        ]
        usages = [compute_resource_usage(matmul, make_arguments(), config.all_kwargs()) for config in configs]
        remaining = get_remaining_stage_counts(autotune_with_pruning(matmul, configs), *make_arguments())
    assert usages == [(metadata.shared, metadata.tmem_size or 0) for metadata in full_metadata]
    assert remaining == [metadata.num_stages for metadata in full_metadata if metadata.shared <= target.shared_bytes]
    assert 0 < len(remaining) < len(configs)


def test_pruned_configs_are_not_lowered():
    a, b, c, k = make_arguments()
    kernel = autotune_with_pruning(matmul, make_configs(2, 3, 6, 9, DEPTH=256))
    with (
        run_on_executor(TARGETS["sm_90"]),
        mock.patch.object(triton.knobs.compilation, "always_compile", True),
        mock.patch.object(CUDABackend, "make_llir", autospec=True, side_effect=CUDABackend.make_llir) as make_llir,
    ):
        kernel[(1,)](a, b, c, k)
    assert {call.args[3].num_stages for call in make_llir.call_args_list} == {2, 3}
    assert_matmul_close(c, a, b.T)


def test_heuristics_keywords_and_early_config_prune_are_applied():
    kernel = triton.heuristics({"DEPTH": lambda args: args["K"] // 4})(matmul)
    configs = [triton.Config({"M": 64}, num_stages=stages) for stages in (2, 3, 8)]
    kernel = autotune_with_pruning(
        kernel, configs, prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[1:]}
    )
    with use_virtual_driver(TARGETS["sm_90"]):
        assert get_remaining_stage_counts(kernel, *make_arguments(), N=64) == [3]


@triton.jit
def copy(source, target, ROWS: tl.constexpr):
    target.store([0, 0], source.load([0, 0]))


def test_pre_hook_may_set_block_shapes():
    def set_block_shapes(args):
        args["source"].block_shape = args["target"].block_shape = [args["ROWS"], 256]

    configs = [triton.Config({"ROWS": 32 << stages}, num_stages=stages, pre_hook=set_block_shapes) for stages in (1, 3)]
    descriptors = [TensorDescriptor.from_tensor(torch.zeros(256, 256), [8, 256]) for _ in range(2)]
    with use_virtual_driver(TARGETS["sm_90"]):
        assert get_remaining_stage_counts(autotune_with_pruning(copy, configs), *descriptors) == [1]


@gluon.jit
def allocate_three_accumulators(out, COLUMNS: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, COLUMNS], [32, 1], [4, 1], [0, 1])
    memory_layout: gl.constexpr = blackwell.TensorMemoryLayout((128, COLUMNS), col_stride=1)
    zeros = gl.zeros((128, COLUMNS), gl.float32, layout)
    first = blackwell.allocate_tensor_memory(gl.float32, [2, 128, COLUMNS], memory_layout)
    second = blackwell.allocate_tensor_memory(gl.float32, [128, COLUMNS], memory_layout, zeros)
    first.index(0).store(zeros)
    gl.store(out, gl.sum(gl.sum(first.index(0).load(layout) + second.load(layout), 1), 0))


def test_tensor_memory_limit_is_checked():
    with use_virtual_driver(TARGETS["sm_100"]), pytest.raises(triton.OutOfResources, match="tensor memory"):
        get_remaining_stage_counts(
            autotune_with_pruning(allocate_three_accumulators, [triton.Config({"COLUMNS": 256})]), torch.zeros(1)
        )


def test_config_with_failed_static_assertion_is_kept():
    with use_virtual_driver(TARGETS["sm_90"]):
        assert get_remaining_stage_counts(autotune_with_pruning(matmul, make_configs(2, M=512)), *make_arguments()) == [
            2
        ]


def test_kernel_without_autotuner_raises():
    with pytest.raises(tritonkit.TritonkitError, match=r"above `triton\.autotune`"):
        tritonkit.prune_oversized(matmul)
