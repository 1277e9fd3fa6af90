"""Tests the expert kernels' shared memory model against the compiler."""

import dataclasses
from unittest import mock

import pytest
import torch

from tritonkit.compiler.compat.resource_usage import compute_resource_usage
from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.kernels.experts import launch_plan, products, shared_memory
from tritonkit.kernels.experts.encodings import Encoding
from tritonkit.kernels.experts.grouped_plans import add_ragged_k_matmul, add_ragged_m_matmul
from tritonkit.kernels.experts.layer_plans import Layer, add_backward_pass, add_forward_pass, add_quantized_forward_pass
from tritonkit.kernels.experts.quantized_products import add_dequantization, build_quantized_spec
from tritonkit.kernels.experts.shared_memory import compute_quantized_shared_memory, compute_shared_memory
from tritonkit.tests.kernels.products import BF16, E4M3

LAYER = Layer(8192, 8, 128, 1536, 384, (768 * 1536, 1536, 1), (1536 * 384, 384, 1), BF16, torch.int64, BF16)


def measure_kernels(target, is_selected, add_launches, *parameters):
    """Return the compiler's shared memory size, name, argument types and constants of a plan's selected kernels.

    None is compiled to machine code.
    """
    measurements = []

    def measure_kernel(kernel, argument_types, constants, _device, **options):
        if is_selected(kernel.__name__):
            arguments = (
                *map(launch_plan.make_compile_argument, argument_types),
                *(launch_plan.wrap_in_constexpr(x) if dataclasses.is_dataclass(x) else x for x in constants),
            )
            size = compute_resource_usage(kernel, arguments, options).shared_bytes
            measurements.append((size, kernel.__name__, argument_types, constants))
        return None, constants

    with use_virtual_driver(target), mock.patch.object(launch_plan, "_compile_kernel", measure_kernel):
        add_launches(launch_plan.PlanBuilder(target, is_cuda=False), *parameters)
    return measurements


def measure_grouped_kernels(target, *plan):
    return [size for size, *_ in measure_kernels(target, lambda name: name.endswith("grouped_matmul"), *plan)]


@pytest.mark.parametrize("name", ["sm_90", "sm_100"])
@pytest.mark.parametrize(
    "plan",
    [
        (add_forward_pass, LAYER, True),
        (add_forward_pass, LAYER._replace(token_count=16), False),
        (add_backward_pass, LAYER, (True, True, True)),
        (add_ragged_k_matmul, BF16, torch.int32, 1000, 512, 512, (4, 512, 512)),
    ],
    ids=["training", "decoding", "backward", "ragged K"],
)
def test_model_matches_compiler(name, plan):
    with mock.patch.object(products, "build_kernel_spec", wraps=products.build_kernel_spec) as build_spec:
        sizes = measure_grouped_kernels(TARGETS[name], *plan)
    assert sizes == [compute_shared_memory(*call.args).total for call in build_spec.call_args_list]
    assert 0 < max(sizes) <= TARGETS[name].shared_bytes


@pytest.mark.parametrize(
    "encoding",
    [
        Encoding("fp8", (128, 768, 1536), E4M3, torch.float32, 128, 128, (72, 12, 1)),
        Encoding("int4", (128, 768, 1536), torch.int16, torch.int32, 64, 1, (24 * 768, 1, 768)),
        Encoding("mxfp4", (128, 768, 1536), torch.int16, torch.uint8, 32, 1, (48 * 768, 1, 768)),
    ],
    ids=lambda encoding: encoding.format,
)
def test_quantized_model_matches_compiler(encoding):
    sizes = measure_grouped_kernels(
        TARGETS["sm_90"], add_quantized_forward_pass, LAYER._replace(encodings=(encoding,) * 2)
    )
    specs = [build_quantized_spec(encoding, is_gated) for is_gated in (True, False)]
    assert sizes == [compute_quantized_shared_memory(spec, encoding.scale_dtype.itemsize).total for spec in specs]
    [(size, *_)] = measure_kernels(TARGETS["sm_90"], bool, add_dequantization, encoding, BF16)
    assert size == shared_memory.compute_dequantization_shared_memory(specs[1], encoding.scale_dtype.itemsize).total


SCRATCH_MODELS = {
    "count_assignments": lambda _, constants: shared_memory.compute_counting_shared_memory(constants[0]),
    "sort_assignments": lambda types, constants: shared_memory.compute_sorting_shared_memory(
        *constants[2:], has_counts=isinstance(types[1], torch.dtype)
    ),
    "prepare_groups": lambda _, constants: shared_memory.compute_preparation_shared_memory(
        constants[1], is_ragged_k=not constants[0]
    ),
    "combine_rows": lambda _, constants: shared_memory.compute_combination_shared_memory(constants[4], constants[3]),
    "backpropagate_swiglu": lambda types, constants: shared_memory.compute_swiglu_gradient_shared_memory(
        constants[1], types[3].itemsize
    ),
}


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("sm_90", (add_backward_pass, LAYER, (True, True, True))),
        ("sm_90", (add_forward_pass, LAYER._replace(expert_count=8), False)),
        ("sm_90", (add_forward_pass, LAYER._replace(token_count=16, expert_count=256), False)),
        ("sm_100", (add_forward_pass, LAYER._replace(token_count=60, id_dtype=torch.int32), False)),
        ("sm_90", (add_ragged_m_matmul, BF16, torch.int32, 1000, 64, (4, 64, 64), (4096, 64, 1))),
        ("sm_90", (add_ragged_m_matmul, BF16, torch.int64, 1000, 64, (500, 64, 64), (4096, 64, 1))),
        ("sm_90", (add_ragged_k_matmul, BF16, torch.int32, 1000, 64, 64, (500, 64, 64))),
    ],
)
def test_scratch_model_matches_compiler(name, plan):
    sizes, names, types, constants = zip(*measure_kernels(TARGETS[name], SCRATCH_MODELS.get, *plan), strict=True)
    models = map(SCRATCH_MODELS.get, names)
    assert sizes == tuple(model(*call).total for model, *call in zip(models, types, constants, strict=True))
