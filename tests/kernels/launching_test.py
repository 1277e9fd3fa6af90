"""Tests the direct launch path against a mock driver. It is used only without a tool, so the executor never runs it."""

import ctypes
import re
import types
from unittest import mock

import pytest
import torch
import triton
from triton.tools.disasm import get_sass

from tritonkit.compiler.compat.ptxas import assemble_ptx
from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.runtime import cuda_driver
from tritonkit.compiler.runtime.virtual_driver import VirtualDriver, use_virtual_driver
from tritonkit.kernels.matmul import execution
from tritonkit.kernels.matmul.config import Config
from tritonkit.kernels.matmul.config_selection import Options
from tritonkit.kernels.matmul.execution import get_prepared_call, multiply
from tritonkit.kernels.matmul.ptx.multicast import SharedBox, add_multicast
from tritonkit.kernels.matmul.ptx.pipeline import merge_right_loads, remove_initialization_barriers
from tritonkit.kernels.matmul.quantization import quantize_weight
from tritonkit.tests.kernels.products import BF16, E4M3, FP32, make_operands, use_fp32_precision

TFLOAT32 = 11
CLUSTER_ATTRIBUTE, PDL_ATTRIBUTE = 4, 6
TENSOR_MAP_INDICES = (0, 7)  # Among the parameters of the matmul kernel.


class TensorMap:
    """A fake tensor map. As in Triton's object, its last 128 bytes are the content."""

    __slots__ = ("address", *(f"unused_{n}" for n in range(15)))

    def __init__(self, address, *_):
        self.address = address


@pytest.fixture
def cuda():
    launches, library, encode = [], mock.Mock(), mock.Mock(side_effect=TensorMap)

    def launch(reference, function, parameters, _):
        config = reference._obj
        attributes = {attribute.id: attribute.value[0] for attribute in config.attributes[: config.attribute_count]}
        words = [ctypes.c_uint64.from_address(address).value for address in parameters]
        launches.append(types.SimpleNamespace(program_count=config.grid[0], attributes=attributes, words=words))
        return 0

    library.cuLaunchKernelEx.side_effect = launch
    encoders = dict.fromkeys(["fill_tma_descriptor", "fill_tma_descriptor_tiled"], encode)
    with (
        mock.patch.multiple(VirtualDriver, create=True, **encoders),
        mock.patch.object(cuda_driver, "load_driver_library", lambda: library),
        mock.patch.dict(execution._call_cache, clear=True),
        use_virtual_driver(TARGETS["sm_90"]),
        use_fp32_precision("tf32"),
    ):
        yield types.SimpleNamespace(launches=launches, library=library, encode=encode)


def make_options(**fields):
    return Options(config=Config("hopper", 64, 64, 32, 4, **fields))


def get_tensor_map_addresses(launch):
    return [ctypes.cast(launch.words[index], ctypes.py_object).value for index in TENSOR_MAP_INDICES]


def test_tensor_map_is_encoded_once_per_address_with_tf32_rounding(cuda):
    a, b = make_operands(192, 64, 64, FP32)
    other = a.clone()
    for left in (a, a, other):
        out = multiply(left, b, options=make_options())
    assert get_tensor_map_addresses(cuda.launches[-1]) == [other.data_ptr(), b.data_ptr()]
    assert cuda.launches[-1].words[14:19] == [out.data_ptr(), 192, 64, 0, 64]
    assert [call.args[3] for call in cuda.encode.call_args_list] == [TFLOAT32] * 3


def test_launches_share_one_workspace(cuda):
    a, b = make_operands(67, 61, 259, FP32)
    options = make_options(pack_a=True, pack_b=True, splits=2)
    out = multiply(a, b, options=options)
    packing, matmul, reduction = cuda.launches
    a_address, packed_a, b_address, packed_b = packing.words[:4]
    assert [a_address, b_address] == [a.data_ptr(), b.data_ptr()]
    assert get_tensor_map_addresses(matmul) == [packed_a, packed_b]
    assert reduction.words[:2] == matmul.words[14:16] == [out.data_ptr(), partials := matmul.words[15]]
    assert packed_a + a.nbytes <= packed_b <= partials - b.nbytes
    for launch, step in zip(
        cuda.launches, get_prepared_call(a, b, options=options).plan._launch_sequence._steps, strict=True
    ):
        assert len(launch.words) == len(set(re.findall(r"_param_\d+", step.compiled.asm["ptx"])))


@pytest.mark.parametrize(
    ("fields", "program_count", "attributes"),
    [
        ({}, 3, {PDL_ATTRIBUTE: 1}),
        ({"placement": "paired"}, 4, {PDL_ATTRIBUTE: 1, CLUSTER_ATTRIBUTE: 2}),
        ({"placement": "ordered"}, 3, {}),
        ({"multicast": "left"}, 6, {PDL_ATTRIBUTE: 1, CLUSTER_ATTRIBUTE: 2}),
        ({"multicast": "right"}, 4, {PDL_ATTRIBUTE: 1, CLUSTER_ATTRIBUTE: 2}),
        ({"multicast": "both"}, 8, {PDL_ATTRIBUTE: 1, CLUSTER_ATTRIBUTE: 4}),
    ],
    ids=str,
)
def test_placement_sets_grid_and_launch_attributes(cuda, fields, program_count, attributes):
    multiply(*make_operands(192, 64, 64, FP32), options=make_options(**fields))
    [launch] = cuda.launches
    assert launch.program_count == program_count
    assert {
        id: value for id, value in launch.attributes.items() if id in (CLUSTER_ATTRIBUTE, PDL_ATTRIBUTE)
    } == attributes


@pytest.mark.parametrize(
    ("multicast", "load_count", "arrival_count"), [("left", 2, 1), ("right", 2, 1), ("both", 4, 2)]
)
def test_multicast_rewrites_every_load_and_arrive(cuda, multicast, load_count, arrival_count):
    """Each tile has two boxes."""
    options = Options(config=Config("hopper", 128, 96, 32, 4, multicast=multicast))
    plan = get_prepared_call(*make_operands(256, 256, 256, FP32), options=options).plan
    original = plan.matmul_launch.compiled.asm["ptx"]
    left, right = SharedBox(0, 64, 128), SharedBox(1, 64, 128)
    rewritten = add_multicast(original, {"left": [left], "right": [right], "both": [left, right]}[multicast])
    assert rewritten.count("multicast::cluster") == load_count
    assert rewritten.count("arrive.shared::cluster") == arrival_count * len(
        re.findall(r"mbarrier\.arrive\.(?!expect)", original)
    )
    assert re.findall(r"mbarrier\.init.*\], (\d+);", rewritten) == ["1"] * 4 + [str(2 + 2 * arrival_count)] * 4
    merged = merge_right_loads(original, 32 * 128)
    assert merged.count("cp.async.bulk") == 3
    assert re.findall(r"expect_tx.*, (\d+);", merged) == [str((128 + 96) * 128)]
    assert (rewritten.count("barrier.cluster.arrive"), rewritten.count("barrier.cluster.wait")) == (2, 1)


def test_each_program_multicasts_half_of_one_box(cuda):
    multiply(
        *make_operands(256, 256, 256, FP32), options=Options(config=Config("hopper", 128, 96, 32, 4, multicast="both"))
    )
    assert [call.args[4] for call in cuda.encode.call_args_list] == [[1, 32, 32], [1, 48, 32]]


@pytest.mark.parametrize(
    ("dtype", "layout", "depth"), [(BF16, "NT", 64), (FP32, "TT", 32), (E4M3, "NT", 128), (E4M3, "TT", 128)], ids=str
)
def test_direct_launch_narrows_only_the_width_of_each_wgmma(cuda, dtype, layout, depth):
    options = Options(config=Config("hopper", 64, 96, depth, 2, is_dynamic=True))
    plan = get_prepared_call(*make_operands(256, 256, 256, dtype, layout), options=options).plan
    [step] = plan._direct_sequence._steps
    full_width = assemble_ptx(step.compiled, remove_initialization_barriers(step.compiled.asm["ptx"]))
    original, narrowed = (get_sass(cubin) for cubin in (full_width, step.build_cluster_binary().cubin))
    assert "GMMA.64x128x" in original
    assert narrowed == original.replace("GMMA.64x128x", "GMMA.64x96x")


def test_mbarriers_are_initialized_before_one_barrier(cuda):
    plan = get_prepared_call(*make_operands(192, 64, 64, FP32), options=make_options()).plan
    ptx = remove_initialization_barriers(plan.matmul_launch.compiled.asm["ptx"])
    instructions = re.findall(r"mbarrier\.init|bar(?=(?:rier)?\.sync)", ptx[ptx.index("mbarrier.init") :])
    assert instructions[:9] == ["mbarrier.init"] * 8 + ["bar"]


@pytest.mark.parametrize(("row_count", "loaded_count"), [(8, 8), (9, 16)])
def test_direct_launch_of_4_bit_weights_loads_half_of_the_columns_if_they_suffice(cuda, row_count, loaded_count):
    weight, options = quantize_weight(torch.ones(128, 256)), Options(config=Config("hopper", 128, 16, 256, 0, True))
    options = options._replace(config=options.config._replace(is_dynamic=True))
    call = get_prepared_call(
        torch.ones(row_count, 256, dtype=BF16), weight.words.T, scale_b=weight.scales, options=options
    )
    [step] = call.plan._direct_sequence._steps
    assert step.build_cluster_binary().descriptor_metadata[1]["block_size"] == [1, loaded_count, 64]
    assert step.args[3].loaded_columns == loaded_count
    assert f"{2 * 64 * 128 + loaded_count * 512};" in step.compiled.asm["ptx"]  # The stage's expected bytes.


def test_driver_error_raises(cuda):
    cuda.library.cuLaunchKernelEx.side_effect = [1]
    with pytest.raises(RuntimeError, match="could not launch"):
        multiply(*make_operands(192, 64, 64, FP32), options=make_options())


def test_launch_hooks_are_forwarded(cuda):
    hook, launcher = mock.Mock(spec=[]), mock.Mock()
    args, options = make_operands(192, 64, 64, FP32), make_options()
    with (
        mock.patch.object(triton.knobs.runtime, "launch_enter_hook", hook),
        mock.patch.object(get_prepared_call(*args, options=options).plan.matmul_launch.compiled, "_run", launcher),
        mock.patch("triton.compiler.CompiledKernel._init_handles"),
    ):
        multiply(*args, options=options)
    assert launcher.call_args.args[7] is hook
    assert not cuda.launches
