"""Tests the public interface of `tritonkit.matmul`, on the executor and on the GPU."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad

import tritonkit
from tritonkit.compiler.compat.resource_usage import compute_resource_usage
from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.kernels.matmul.config_selection import select_config
from tritonkit.kernels.matmul.op import TORCH_ACTIVATIONS
from tritonkit.kernels.matmul.plan import LaunchBuilder
from tritonkit.tests.kernels.products import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    LAYOUTS,
    assert_matmul_close,
    describe_matmul,
    make_operands,
    make_small_target,
    run_on_executor,
    use_fp32_precision,
)


@pytest.fixture
def check_values():
    return True


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, check_values):
    torch.manual_seed(0)
    with run_on_executor(make_small_target(), check_values) if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def randn(device):
    return lambda *shape, dtype=BF16: torch.randn(shape, device=device).to(dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sizes", [(40, 56, 72), (1, 1, 1), (5, 3, 7), (0, 8, 8), (8, 0, 8), (8, 8, 0)], ids=str)
def test_sizes(device, sizes, layout):
    a, b = make_operands(*sizes, BF16, layout, device)
    assert_matmul_close(tritonkit.matmul(a, b), a, b)


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 24, 32), (3, 32, 40)),
        ((3, 24, 32), (32, 40)),
        ((24, 32), (2, 3, 32, 40)),
        ((2, 1, 24, 32), (3, 32, 40)),
        ((0, 24, 32), (32, 40)),
        ((32,), (3, 32, 40)),
        ((24, 32), (32,)),
        ((32,), (32,)),
    ],
    ids=str,
)
def test_batches_and_vectors_broadcast_as_in_torch(randn, shapes):
    a, b = (randn(*shape) for shape in shapes)
    assert_matmul_close(tritonkit.matmul(a, b), a, b)


VIEWS = {
    "offset": lambda x: x[0, 0, :24, 1:33],
    "padded": lambda x: x[0, :, :23, :32],
    "strided": lambda x: x[0, 0, ::2, ::2],
    "expanded rows": lambda x: x[0, 0, :1, :32].expand(24, 32),
    "expanded batch": lambda x: x[0, 0, :24, :32].expand(3, 24, 32),
    "heads": lambda x: x[..., :32].transpose(1, 2)[:, :2],
    "negated": lambda x: torch._neg_view(x[0, 0, :24, :32]),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(randn, view):
    a, b = VIEWS[view](randn(2, 3, 48, 64)), randn(32, 40)
    assert_matmul_close(tritonkit.matmul(a, b), a, b)
    assert_matmul_close(tritonkit.matmul(b.T, a.mT), b.T, a.mT)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("activation", TORCH_ACTIVATIONS)
@pytest.mark.parametrize("check_values", [False])  # The bias has NaN and infinity on purpose.
def test_bias_and_activation(device, randn, activation, dtype):
    (a, b), bias = make_operands(16, 64, 0, FP16, "NT", device), torch.linspace(-9, 9, 128, device=device)[::2]
    bias[:4] = torch.tensor([torch.nan, torch.inf, 1e30, -1e30])
    result = tritonkit.matmul(a, b, bias=bias, activation=activation, out_dtype=dtype)
    expected = TORCH_ACTIVATIONS[activation](bias.double()).expand(16, 64).clone()
    expected[:, 1] = torch.inf
    tolerance = {"rtol": 2**-8, "atol": 2e-5} if dtype == BF16 else {"rtol": 1e-5, "atol": 1e-6}
    torch.testing.assert_close(result.double(), expected, equal_nan=True, **tolerance)


def test_mixed_fp8_dtypes(randn):
    a, b = randn(32, 64, dtype=E4M3), randn(48, 64, dtype=E5M2).T
    assert tritonkit.matmul(a, b).dtype == BF16
    assert_matmul_close(tritonkit.matmul(a, b), a, b)


@pytest.mark.parametrize("setting", ["ieee", "none"])
def test_fp32_is_not_rounded_unless_torch_allows_it(device, setting):
    a, b = torch.eye(64, device=device), torch.rand(64, 64, device=device).T
    with use_fp32_precision("tf32"):
        tritonkit.matmul(a, b)
    with use_fp32_precision(setting):
        assert torch.equal(tritonkit.matmul(a, b), b)


@pytest.mark.parametrize("tf32", [True, False])
@pytest.mark.parametrize("name", ["sm_86", "sm_90", "sm_100"])
def test_fp32_uses_tensor_cores_only_with_tf32(name, tf32):
    matmul, target = describe_matmul(16, 64, 64, FP32, tf32=tf32), TARGETS[name]
    with use_virtual_driver(target):
        assert (
            "tf32"
            in LaunchBuilder(matmul, select_config(matmul.problem, target), target)
            .build_matmul_launch()
            .compiled.asm["ptx"]
        ) is tf32


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:24, :40], lambda x: x[:24, 3:43], lambda x: x.T[:24, :40], lambda x: x[:48:2, :40]],
    ids=["corner", "unaligned", "transposed", "strided"],
)
def test_only_elements_of_out_are_written(randn, view):
    a, b, storage = randn(24, 32), randn(32, 40), randn(48, 48)
    expected, out = storage.clone(), view(storage)
    assert tritonkit.matmul(a, b, out=out) is out
    assert out._version > 0
    assert_matmul_close(out, a, b)
    view(expected).copy_(out)
    assert torch.equal(storage, expected)


def test_out_may_alias_an_operand(randn):
    a, b = randn(72, 72), randn(72, 72)
    original = a.clone()
    assert_matmul_close(tritonkit.matmul(a, b, out=a), original, b)


@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize("shapes", [((2, 24, 32), (32, 40)), ((24, 32), (2, 32, 40)), ((32,), (32, 40))], ids=str)
def test_gradients(randn, shapes, activation):
    inputs = [randn(*shape, dtype=FP32).requires_grad_() for shape in (*shapes, (40,))]
    a, b, bias = reference_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    result = tritonkit.matmul(*inputs[:2], bias=inputs[2], activation=activation)
    weights = randn(*result.shape, dtype=FP32)
    expected = torch.autograd.grad(
        TORCH_ACTIVATIONS.get(activation, lambda x: x)(a @ b + bias), reference_inputs, weights.double()
    )
    for gradient, reference in zip(torch.autograd.grad(result, inputs, weights), expected, strict=True):
        torch.testing.assert_close(gradient.double(), reference, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*batching rule")
def test_torch_func_gives_per_sample_gradients(randn):
    x, weight = randn(2, 24, 32), randn(40, 32)
    compute_gradient = torch.func.grad(lambda x, weight: tritonkit.matmul(x, weight.T).sum(), 1)
    gradients = torch.vmap(compute_gradient, (0, None))(x, weight)
    assert_matmul_close(gradients, x.new_ones(40, 24), x)


def test_torch_compile_has_no_graph_break(device, randn):
    def layer(x, weight, bias):
        return tritonkit.matmul(x, weight.T, bias=bias, activation="relu") * 2

    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    x, weight, bias = randn(24, 32), randn(40, 32), randn(40)
    assert torch.equal(compiled(x, weight, bias), layer(x, weight, bias))
    weight.requires_grad_()
    assert torch.equal(*(torch.autograd.grad(f(x, weight, bias).sum(), weight)[0] for f in (compiled, layer)))


def test_cuda_tensors_are_emulated_without_a_gpu():
    with tritonkit.check(target="sm_90") as report:
        a, b = make_operands(40, 56, 72, device="cuda")
        result = tritonkit.matmul(a, b)
        assert result.is_cuda
        assert_matmul_close(result, a, b)
    assert (report.launches, report.findings, report.unchecked) == (1, [], [])


def test_meta_tensors_infer_the_shape():
    result = tritonkit.matmul(torch.empty(3, 5, 7, device="meta"), torch.empty(7, 2, device="meta"))
    assert (result.shape, result.device.type) == ((3, 5, 2), "meta")


@pytest.mark.parametrize(
    "sizes", [(1 << 31, 8, 8), (8, (1 << 31) + 8, 8), (8, 8, 1 << 32), (1 << 16, 1 << 16, 1 << 16)]
)
def test_sizes_beyond_32_bits_compile(sizes):
    matmul, target = describe_matmul(*sizes), TARGETS["sm_90"]
    config = select_config(matmul.problem, target)
    assert (config.family == "portable") is (max(sizes) >= 1 << 31)
    with use_virtual_driver(target):
        assert (
            compute_resource_usage(*LaunchBuilder(matmul, config, target).get_matmul_call(), {}).shared_bytes
            <= target.shared_bytes
        )


def make_ones(*shape, **kwargs):
    return torch.ones(shape, **kwargs)


@pytest.mark.parametrize(
    ("a", "b", "kwargs", "message"),
    [
        (make_ones(2, 3), make_ones(4, 5), {}, r"cannot be multiplied \(\[2, 3\] and \[4, 5\]\)"),
        (make_ones(2, 2, 3), make_ones(3, 3, 5), {}, "batch dimensions of a and b cannot be broadcast"),
        (make_ones(), make_ones(3, 3), {}, "they are 0D and 2D"),
        (make_ones(2, 3), make_ones(3, 5, dtype=FP16), {}, "same dtype, but got torch.float32 and torch.float16"),
        (
            make_ones(2, 3, dtype=torch.int8),
            make_ones(3, 5, dtype=torch.int8),
            {},
            "must be torch.float16, .* got torch.int8",
        ),
        (make_ones(2, 3), make_ones(3, 5, device="meta"), {}, "a is on cpu and b on meta"),
        (make_ones(2, 3), make_ones(3, 5), {}, "must be on a CUDA device, but they are on cpu"),
        (make_ones(2, 3).to_sparse(), make_ones(3, 5), {}, "dense"),
        (make_ones(2, 3), make_ones(3, 5), {"bias": make_ones(2)}, r"bias must have shape \[5\], but got \[2\]"),
        (make_ones(2, 3), make_ones(3, 5), {"bias": make_ones(5, dtype=torch.int32)}, "bias must be torch.float16"),
        (make_ones(2, 3), make_ones(3, 5), {"activation": "tanh"}, "activation must be relu, gelu, gelu_tanh or silu"),
        (make_ones(2, 3), make_ones(3, 5), {"out_dtype": E4M3}, "the result must be"),
        (make_ones(2, 3), make_ones(3, 5), {"out": make_ones(5, 2)}, r"out must have shape \[2, 5\]"),
        (make_ones(2, 3), make_ones(3, 5), {"out": make_ones(2, 5, dtype=FP16)}, "out must have dtype torch.float32"),
        (
            make_ones(2, 3, requires_grad=True),
            make_ones(3, 5),
            {"out": make_ones(2, 5)},
            "out= does not support automatic",
        ),
    ],
)
def test_invalid_operands_raise(a, b, kwargs, message):
    with pytest.raises(RuntimeError, match=message) as error:
        tritonkit.matmul(a, b, **kwargs)
    assert isinstance(error.value, tritonkit.TritonkitError)


def test_non_tensor_and_forward_mode_arguments_raise():
    with pytest.raises(TypeError, match="takes tensors, but got list"):
        tritonkit.matmul([[1.0]], make_ones(1, 1))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        tritonkit.matmul(forward_ad.make_dual(make_ones(2, 2), make_ones(2, 2)), make_ones(2, 2))
