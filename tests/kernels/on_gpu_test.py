"""The tests of `tritonkit.matmul` that need a GPU."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tritonkit
from tritonkit.kernels.matmul.config import Config
from tritonkit.kernels.matmul.config_selection import Options
from tritonkit.kernels.matmul.execution import multiply
from tritonkit.tests.kernels.products import (
    BF16,
    E4M3,
    FP16,
    FP32,
    LAYOUTS,
    assert_matmul_close,
    make_operands,
    use_fp32_precision,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [FP16, FP32, E4M3], ids=str)
def test_random_sizes(dtype, layout):
    rng = random.Random(f"{dtype} {layout}")
    for alignment in (1, 16, 16):
        a, b = make_operands(
            *(int(2 ** rng.uniform(4, 12.3)) // alignment * alignment for _ in "mnk"), dtype, layout, "cuda"
        )
        with use_fp32_precision("tf32"):
            result = tritonkit.matmul(a, b)
            assert_matmul_close(result, a, b)
            assert all(torch.equal(tritonkit.matmul(a, b), result) for _ in range(5))


def test_tf32_is_rounded_and_not_truncated():
    a, b = torch.eye(2048, device="cuda"), torch.rand(2048, 2048, device="cuda") + 1
    with use_fp32_precision("tf32"):
        assert 0 < (tritonkit.matmul(a, b) - b).abs().max() <= 2**-11


@pytest.mark.parametrize(
    "sizes",
    [(1 << 16, 33024, 64), (1 << 16, 33001, 64), (64, 33024, 1 << 16), (64, 33024, 65537), ((1 << 31) + 5, 1, 1)],
    ids=str,
)
def test_more_than_2_to_the_31_elements(sizes):
    m, n, k = sizes
    a, b = torch.randn(m, k, dtype=BF16, device="cuda"), torch.randn(n, k, dtype=BF16, device="cuda").T
    result = tritonkit.matmul(a, b)
    for edge in (slice(0, 300), slice(-300, None)):
        expected = a[edge].double() @ b[:, edge].double()
        assert (result[edge, edge] - expected).norm() < 3e-3 * expected.norm()


@pytest.mark.parametrize("sizes", [(1000, 1000, 1000), (16, 256, 16384), (1001, 1003, 1005)], ids=str)
def test_cuda_graphs(sizes):
    """The first call at these sizes is the captured one."""
    (a, b), graph = make_operands(*sizes, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tritonkit.matmul(a, b)
    for _ in range(2):
        a.normal_()
        graph.replay()
        assert_matmul_close(result, a, b)


def test_each_launch_waits_for_the_previous_kernel():
    """Launches overlap, so a missing wait would read a result that is still being written."""
    start = torch.randn(1024, 1024, device="cuda").to(BF16)
    x, shift, graph = start, torch.eye(1024, device="cuda", dtype=BF16).roll(1, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(50):
            x = tritonkit.matmul(x, shift)
    graph.replay()
    assert torch.equal(x, start.roll(50, 1))


def test_first_cuda_call_on_a_new_thread():
    a, b = make_operands(256, 256, 256, device="cuda")
    tritonkit.matmul(a, b)
    other = a.clone()
    with ThreadPoolExecutor(1) as pool:
        assert_matmul_close(pool.submit(tritonkit.matmul, other, b).result(), a, b)


def test_autocast():
    a, b = make_operands(40, 56, 72, FP32, device="cuda")
    with torch.autocast("cuda", BF16):
        result = tritonkit.matmul(a, b)
    assert_matmul_close(result, a.to(BF16), b.to(BF16))
    assert result.dtype == BF16


def test_operator_passes_opcheck():
    a, b = (tensor.requires_grad_() for tensor in make_operands(40, 56, 72, device="cuda"))
    tritonkit.matmul(a, b)
    assert set(torch.library.opcheck(torch.ops.tritonkit.matmul, (a, b, None, None, None)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("multicast", ["left", "right", "both"])
@pytest.mark.parametrize(
    "config",
    [
        Config("hopper", 64, 64, 64, 3),
        Config("hopper", 128, 192, 64, 0, defer=True),
        Config("hopper", 128, 128, 64, 0, splits=2),
    ],
    ids=["odd stages", "deferred", "split"],
)
def test_multicast_is_bitwise_identical(config, multicast):
    """Tools check the kernel without multicast, so test its synchronization over many waves and odd tile counts."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    a, b = make_operands(2184, 3144, 1000, device="cuda")
    options = Options(config=config._replace(multicast=multicast))
    with tritonkit.check():
        expected = multiply(a, b, options=options)
    assert_matmul_close(expected, a, b)
    assert all(torch.equal(result, expected) for result in [multiply(a, b, options=options) for _ in range(200)])


@pytest.mark.parametrize(
    "environment", [{"TRITON_STORE_BINARY_ONLY": "1"}, {"TRITON_INSTRUMENTATION_MODE": "consan"}], ids=str
)
def test_compiler_environment_variables(environment, tmp_path):
    """On Hopper the tile is pinned, because Triton's ConSan takes over a minute to compile the selected one."""
    config = Config("hopper", 64, 64, 64, 2) if torch.cuda.get_device_capability() == (9, 0) else None
    script = (
        "import torch, triton\n"
        "triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device='cuda'))  # For ConSan.\n"
        "from tritonkit.kernels.matmul.config_selection import Config, Options\n"
        "from tritonkit.kernels.matmul.execution import multiply\n"
        f"options = Options(config={config!r})\n"
        "a, b = torch.randn(2, 256, 256, dtype=torch.bfloat16, device='cuda')\n"
        "for _ in range(2): torch.testing.assert_close(multiply(a, b, options=options), a @ b, atol=1, rtol=0.02)"
    )
    environment = os.environ | environment | {"TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=90)
    assert result.returncode == 0, result.stderr
