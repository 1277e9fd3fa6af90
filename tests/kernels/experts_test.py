"""Tests `tritonkit.apply_experts` and `tritonkit.grouped_matmul`. On the CPU, every launch is fully checked."""

import contextlib
import functools
import itertools
from unittest import mock

import pytest
import torch
from torch.nn import functional

import tritonkit
from tritonkit.compiler.consan import options as consan
from tritonkit.compiler.errors import KernelFailed, UnsupportedSetup
from tritonkit.kernels.experts import execution, layer_plans
from tritonkit.kernels.experts.launch_plan import LaunchPlan
from tritonkit.kernels.experts.op import apply_experts, grouped_matmul
from tritonkit.kernels.matmul.quantization import quantize_weight
from tritonkit.tests.kernels.products import BF16, E4M3, FP16, assert_matmul_close, make_small_target, run_on_executor
from tritonkit.tools.bench.workloads.experts import (
    Model,
    apply_experts_in_float64,
    compute_gradients,
    compute_relative_error,
    make_layer_arguments,
)

# No size is a multiple of a tile. Tests share sizes where they can, because each size compiles its own kernels.
MODEL = Model(hidden_size=160, intermediate_size=96, expert_count=4, top_k=2)
FEW_TOKENS, MANY_TOKENS = 20, 300  # They select different tiles, and different routing kernels.
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
on_every_target = pytest.mark.parametrize("device", ["sm_90", "sm_100", GPU], indirect=True)


def check_on_executor(target="sm_90"):
    """Shared memory is checked by replaying each launch. A proof for all launches takes seconds for each kernel."""
    return run_on_executor(make_small_target(target), consan=consan.Options(prove_kernels=False))


@pytest.fixture(params=["sm_90", GPU])
def device(request):
    torch.manual_seed(0)
    with contextlib.nullcontext() if request.param == "cuda" else check_on_executor(request.param):
        yield "cuda" if request.param == "cuda" else "cpu"


def assert_layer_close(arguments, indices=(0, 1, 2, 4), tolerance=7e-3):
    """Compare the output and the gradients with float64, and return them."""
    out_gradient = torch.randn_like(arguments[0])
    results = compute_gradients(apply_experts, arguments, out_gradient, indices)
    doubles = [argument.double() if argument.is_floating_point() else argument for argument in arguments]
    references = compute_gradients(apply_experts_in_float64, doubles, out_gradient, indices)
    for actual, expected in zip(results, references, strict=True):
        assert compute_relative_error(actual, expected) < tolerance
        assert (actual - expected).abs().max() < 3 * tolerance * expected.abs().max()
    return results


@on_every_target
def test_layer_with_skewed_and_empty_experts(device):
    arguments = make_layer_arguments(MODEL, MANY_TOKENS, device)
    arguments[3] = torch.tensor([0, 2, 3, 3, 3, 3], device=device)[torch.randint(6, arguments[3].shape)]
    _, _, gate_up_gradient, down_gradient, _ = assert_layer_close(arguments)
    assert not gate_up_gradient[1].any() and not down_gradient[1].any()


def test_few_tokens_with_frozen_transposed_float16_weights(device):
    x, gate_up, down, expert_ids, expert_weights = make_layer_arguments(Model(136, 72, 4, 2), FEW_TOKENS, device, FP16)
    gate_up, down = gate_up.mT.contiguous().mT, down.mT.contiguous().mT
    assert_layer_close([x, gate_up, down, expert_ids.int(), expert_weights.float()], (0, 4), tolerance=1e-3)


def test_routing_program_with_several_blocks(device, monkeypatch):
    monkeypatch.setattr(layer_plans, "_MAX_SORT_PROGRAMS", 2)
    assert_layer_close(make_layer_arguments(MODEL, 777, device), (1,))


def test_copied_tokens_and_long_sums(device, monkeypatch):
    monkeypatch.setattr(layer_plans, "_MIN_COPIED_INTERMEDIATE_SIZE", 0)
    arguments = make_layer_arguments(Model(776, 72, 2, 2), 60, device)
    assert compute_relative_error(apply_experts(*arguments), apply_experts_in_float64(*arguments)) < 7e-3


def test_strided_and_unaligned_arguments(device):
    arguments = make_layer_arguments(MODEL, FEW_TOKENS, device)
    views = [torch.stack([argument, argument], -1)[..., 1] for argument in arguments]
    result = apply_experts(*views)
    assert torch.equal(result, apply_experts(*arguments))
    assert compute_relative_error(result, apply_experts_in_float64(*arguments)) < 7e-3


def test_repeated_call_is_validated_once_and_copies_every_time(device):
    arguments = make_layer_arguments(MODEL, FEW_TOKENS, device)
    strided = [arguments[0].T.contiguous().T, *arguments[1:]]
    expected = apply_experts(*arguments)
    with mock.patch.object(execution, "validate_layer", wraps=execution.validate_layer) as validate:
        assert all(torch.equal(apply_experts(*inputs), expected) for inputs in (arguments, strided, strided))
    assert validate.call_count == 2


def test_no_tokens_give_zero_gradients(device):
    arguments = make_layer_arguments(MODEL, 0, device)
    out, _, gate_up_gradient, _, _ = compute_gradients(apply_experts, arguments, arguments[0])
    assert out.shape == (0, MODEL.hidden_size) and not gate_up_gradient.any()


def test_torch_compile_has_no_graph_break(device):
    compiled = torch.compile(
        apply_experts, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    arguments = make_layer_arguments(MODEL, MANY_TOKENS, device)
    results = [compute_gradients(function, arguments, arguments[0], (2, 4)) for function in (compiled, apply_experts)]
    assert all(map(torch.equal, *results))


def test_torch_func_gives_the_gradients_of_autograd(device):
    arguments = make_layer_arguments(MODEL, MANY_TOKENS, device)
    compute_loss_gradients = torch.func.grad(lambda *inputs: (apply_experts(*inputs) * arguments[0]).sum(), (2, 4))
    _, *expected = compute_gradients(apply_experts, arguments, arguments[0], (2, 4))
    assert all(map(torch.equal, compute_loss_gradients(*arguments), expected))


def test_graph_replay_reads_new_expert_ids():
    with contextlib.nullcontext() if torch.cuda.is_available() else check_on_executor():
        arguments, graph = make_layer_arguments(MODEL, FEW_TOKENS, "cuda"), torch.cuda.CUDAGraph()
        apply_experts(*arguments)
        with torch.cuda.graph(graph):
            out = apply_experts(*arguments)
        arguments[3].fill_(2)
        graph.replay()
        assert compute_relative_error(out, apply_experts_in_float64(*arguments)) < 7e-3


@pytest.mark.parametrize("name", ["Qwen3Moe", "Mixtral"])
def test_layer_replaces_the_experts_of_a_transformers_model(device, name, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 160, "intermediate_size": 96, "moe_intermediate_size": 96, "head_dim": 16, "vocab_size": 50}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, **counts, num_local_experts=4, initializer_range=0.1)
    model = getattr(transformers, f"{name}ForCausalLM")(config).to(device, BF16)
    tokens, experts = torch.randint(50, (2, MANY_TOKENS // 2), device=device), model.model.layers[0].mlp.experts

    def run_training_step():
        output = model(tokens, labels=tokens)
        return output.logits, *torch.autograd.grad(output.loss, list(model.parameters()))

    references = run_training_step()
    monkeypatch.setattr(
        experts,
        "forward",
        lambda x, ids, weights: apply_experts(x, experts.gate_up_proj, experts.down_proj, ids, weights),
    )
    errors = [compute_relative_error(*pair) for pair in zip(run_training_step(), references, strict=True)]
    assert 0 < max(errors) < 3e-2


def quantize_to_fp8(weight, scale_shape):
    """Return fp8 values, random scales of `scale_shape`, and the product of the two."""
    values, scales = weight.mul(64).to(E4M3), (torch.rand(len(weight), *scale_shape, device=weight.device) + 0.5) / 64
    factors = scales
    for dimension in (1, 2):
        if 1 < scales.shape[dimension] < weight.shape[dimension]:
            factors = factors.repeat_interleave(128, dimension).narrow(dimension, 0, weight.shape[dimension])
    return values, scales, (values.float() * factors).to(weight.dtype)


@pytest.mark.parametrize(
    ("device", "formats", "dtype"),
    [
        pytest.param(target, formats, dtype, marks=[pytest.mark.gpu] * (target == "cuda"))
        for cpu_target, formats, dtype in [
            ("sm_90", ("int4", (2, 1)), BF16),
            ("sm_100", ((3, 2), "mxfp4"), BF16),
            (None, ((320, 1), "int4"), FP16),
        ]
        for target in filter(None, (cpu_target, "cuda"))
    ],
    indirect=["device"],
    ids=str,
)
def test_quantized_weights_are_decoded_in_the_product(device, formats, dtype):
    """A format is a 4-bit format's name, or the shape of an fp8 matrix's scales."""
    arguments = make_layer_arguments(Model(160, 160, 3, 2), 30, device, dtype)
    x, _, _, expert_ids, expert_weights = arguments
    weights, scales = [], {}
    for index, name, format in zip((1, 2), ("gate_up_scale", "down_scale"), formats, strict=True):
        if isinstance(format, str):
            weight = quantize_weight(arguments[index], format, group_size=32)
            arguments[index] = weight.dequantize(dtype)
        else:
            weight, scales[name], arguments[index] = quantize_to_fp8(arguments[index], format)
        weights.append(weight)
    result = apply_experts(x, *weights, expert_ids, expert_weights, **scales)
    assert compute_relative_error(result, apply_experts_in_float64(*arguments)) < 7e-3


def test_quantized_product_of_one_step(device):
    x, gate_up, down, *routing = make_layer_arguments(Model(128, 128, 3, 2), 30, device)
    gate_up, down = quantize_weight(gate_up), quantize_weight(down)
    expected = apply_experts_in_float64(x, gate_up.dequantize(), down.dequantize(), *routing)
    assert compute_relative_error(apply_experts(x, gate_up, down, *routing), expected) < 7e-3


def test_quantized_weights_give_the_gradients_of_their_dense_values(device):
    x, gate_up, down, *routing = make_layer_arguments(MODEL, MANY_TOKENS, device)
    gate_up, (values, scale, down) = quantize_weight(gate_up, "int4", group_size=32), quantize_to_fp8(down, (160, 1))
    function = functools.partial(apply_experts, down_scale=scale)
    results = compute_gradients(lambda x: function(x, gate_up, values, *routing), [x], x, [0])
    assert all(
        map(torch.equal, results, compute_gradients(apply_experts, [x, gate_up.dequantize(), down, *routing], x, [0]))
    )


@pytest.mark.parametrize(
    ("scale_shapes", "message"),
    [
        (((4, 1, 1), None), "both quantized"),
        (((4, 1, 1), (4, 3, 1)), r"down_scale must have shape \(4, 1 or 2 or 160, 1 or 1\)"),
        (((4, 1), (4, 1, 1)), "gate_up_scale must have shape"),
    ],
)
def test_invalid_scale_raises(scale_shapes, message):
    x, gate_up, down, *routing = make_layer_arguments(Model(160, 64, 4, 2), FEW_TOKENS, "cpu")
    gate_up_scale, down_scale = (shape and torch.ones(shape) for shape in scale_shapes)
    with pytest.raises(tritonkit.TritonkitError, match=message):
        apply_experts(x, gate_up.to(E4M3), down.to(E4M3), *routing, gate_up_scale=gate_up_scale, down_scale=down_scale)


def make_groups(sizes, device):
    ends = list(itertools.accumulate(sizes))
    return torch.tensor(ends, dtype=torch.int32, device=device), list(map(slice, [0, *ends], ends))


def compute_grouped_gradients(a, b, offsets):
    result = grouped_matmul(a.requires_grad_(), b.requires_grad_(), offsets)
    gradient = torch.randn_like(result)
    return result.detach(), gradient, *torch.autograd.grad(result, (a, b), gradient)


@pytest.mark.parametrize(
    ("device", "is_transposed"),
    [("sm_90", False), ("sm_100", True), *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in (False, True))],
    indirect=["device"],
)
def test_ragged_m(device, is_transposed):
    offsets, groups = make_groups([0, 131, 1, 0, 200], device)
    a, b = torch.randn(340, 72, device=device, dtype=BF16), torch.randn(5, 72, 264, device=device, dtype=BF16)
    b = b.mT.contiguous().mT if is_transposed else b
    result, gradient, a_gradient, b_gradient = compute_grouped_gradients(a, b, offsets)
    assert b_gradient.stride() == b.stride()
    assert not result[332:].any() and not a_gradient[332:].any()
    for index, rows in enumerate(groups):
        assert_matmul_close(result[rows], a[rows], b[index])
        assert_matmul_close(a_gradient[rows], gradient[rows], b[index].T)
        assert_matmul_close(b_gradient[index], a[rows].T, gradient[rows])


def test_ragged_k(device):
    offsets, groups = make_groups([0, 131, 1, 0, 200], device)
    a, b = torch.randn(72, 340, device=device, dtype=BF16), torch.randn(340, 264, device=device, dtype=BF16)
    result, gradient, a_gradient, b_gradient = compute_grouped_gradients(a, b, offsets)
    for index, rows in enumerate(groups):
        assert_matmul_close(result[index], a[:, rows], b[rows])
        assert_matmul_close(a_gradient[:, rows], gradient[index], b[rows].T)
        assert_matmul_close(b_gradient[rows], a[:, rows].T, gradient[index])


def test_nan_stays_in_its_group(device):
    offsets, groups = make_groups([30, 5, 30, 0, 0], device)
    a, b = torch.randn(70, 72, device=device, dtype=BF16), torch.randn(70, 264, device=device, dtype=BF16)
    for rows in (groups[1], slice(65, None)):
        a[rows], b[rows] = torch.nan, torch.nan
    assert grouped_matmul(a.T, b, offsets).isnan().flatten(1).any(1).tolist() == [False, True, False, False, False]


def test_group_of_several_bands(device):
    offsets, groups = make_groups([3, 2200, 0, 0, 20], device)
    a, b = torch.randn(2223, 72, device=device, dtype=BF16), torch.randn(5, 72, 264, device=device, dtype=BF16)
    result = grouped_matmul(a, b, offsets)
    for index, rows in enumerate(groups):
        assert_matmul_close(result[rows], a[rows], b[index])


@pytest.mark.parametrize(("shape", "has_bias"), [((2, 1100, 72), False), ((5, 72), True)], ids=str)
def test_swiglu_activation_of_matmul(device, shape, has_bias):
    a, weight = torch.randn(shape, device=device, dtype=BF16), torch.randn(1024, 72, device=device, dtype=BF16) / 8
    bias = torch.randn(1024, device=device, dtype=BF16) if has_bias else None
    gate, up = (a.double() @ weight.double().T + (bias if has_bias else 0)).chunk(2, -1)
    with mock.patch.object(LaunchPlan, "__call__", autospec=True, side_effect=LaunchPlan.__call__) as run_plan:
        result = tritonkit.matmul(a, weight.T, bias=bias, activation="swiglu")
    assert compute_relative_error(result, functional.silu(gate) * up) < 5e-3
    assert run_plan.called is not has_bias


def collect_failed_assertions(function, *arguments):
    with tritonkit.check(target="sm_90") as report, pytest.raises(KernelFailed):
        function(*arguments)
    return [finding.message for finding in report.findings]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion destroys the CUDA context")
class TestDeviceAssertions:
    @pytest.mark.parametrize("expert_id", [-1, 4, 1 << 32])
    def test_invalid_expert_id(self, expert_id):
        arguments = make_layer_arguments(MODEL, FEW_TOKENS, "cpu")
        arguments[3][7, 1] = expert_id
        (message,) = collect_failed_assertions(apply_experts, *arguments)
        assert "expert_ids must be in [0, number of experts)" in message

    @pytest.mark.parametrize("sizes", [[-1, 5, 0, 0, 0], [9, -1, 0, 0, 0], [0, 0, 0, 0, 341]], ids=str)
    def test_invalid_offsets(self, sizes):
        a, b = torch.ones(340, 72, dtype=BF16), torch.ones(5, 72, 264, dtype=BF16)
        (message,) = collect_failed_assertions(grouped_matmul, a, b, make_groups(sizes, "cpu")[0])
        assert "offsets must be non-decreasing" in message


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x.float(), "x is torch.float32"),
        (0, lambda x: x[1:], r"x has shape \(19, 160\)"),
        (0, lambda x: x.to("meta"), "x is on meta"),
        (0, lambda x: x.to_sparse(), "only dense tensors"),
        (0, lambda x: x, "must be on a CUDA device"),
        (1, lambda gate_up: gate_up.mT, r"gate_up has shape \(4, 160, 192\)"),
        (3, lambda ids: ids.float(), "expert_ids must be int32 or int64"),
        (4, lambda weights: weights[:, :1], r"expert_weights has shape \(20, 1\)"),
    ],
)
def test_invalid_layer_argument_raises(index, change, message):
    arguments = make_layer_arguments(MODEL, FEW_TOKENS, "cpu")
    arguments[index] = change(arguments[index])
    with pytest.raises(tritonkit.TritonkitError, match=message):
        apply_experts(*arguments)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((4, 8), (2, 16, 8), (2,)), r"b has shape \(2, 16, 8\)"),
        (((4, 8), (2, 8, 8), (3,)), r"offsets has shape \(3,\)"),
        (((4, 8), (2, 8, 12), (2,)), "N must be a multiple of 8"),
        (((8, 4), (4, 8), (1025,)), "must be 1 to 1024, but is 1025"),
    ],
)
def test_invalid_grouped_shape_raises(shapes, message):
    with pytest.raises(tritonkit.TritonkitError, match=message):
        grouped_matmul(*(torch.zeros(s, dtype=d) for s, d in zip(shapes, (BF16, BF16, torch.int32), strict=True)))


def test_unsupported_gpu_raises():
    with check_on_executor("sm_80"), pytest.raises(UnsupportedSetup, match="this one is sm_80"):
        apply_experts(*make_layer_arguments(MODEL, FEW_TOKENS, "cpu"))
