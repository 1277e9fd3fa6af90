"""The stage count comes from an exact shared-memory model. The baseline reserves 32 KB and gives fp32 three stages."""

import pytest

from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.kernels.matmul.config import Config
from tritonkit.kernels.matmul.config_selection import Options, select_config
from tritonkit.kernels.matmul.plan import LaunchBuilder
from tritonkit.kernels.matmul.shared_memory import compute_shared_memory
from tritonkit.tests.kernels.products import FP32, describe_matmul
from tritonkit.tests.patches.golden import assert_golden, format_golden_ir


def compile_matmul(target_name, layout, options):
    """Return the configuration, shared-memory model and kernel of a 4096^3 TF32 matmul. The kernel must load."""
    matmul, target = describe_matmul(4096, 4096, 4096, FP32, layout), TARGETS[target_name]
    config = select_config(matmul.problem, target, options)
    with use_virtual_driver(target):
        kernel = LaunchBuilder(matmul, config, target).build_matmul_launch().compiled
        assert kernel.run
    model = compute_shared_memory(matmul.problem, config)
    assert kernel.metadata.shared == model.total <= target.shared_bytes
    return config, model, kernel


@pytest.mark.parametrize("exact", [True, False], ids=["on", "off"])
def test_golden_ir(request, exact):
    """A narrow tile keeps the epilogue, and so the golden, short."""
    _, _, kernel = compile_matmul("sm_90", "NT", Options(exact, Config("hopper", 64, 16, 128, 0)))
    text = format_golden_ir(Kernel(kernel).read_module(), kernel.metadata.target)
    assert f"memdesc<{5 if exact else 3}x64x128xf32" in text
    assert_golden(request, f"matmul_exact_smem_{'on' if exact else 'off'}", text)


@pytest.mark.parametrize("target_name", ["sm_90", "sm_100"])
def test_threshold(target_name):
    (on, _, _), (off, _, _) = (compile_matmul(target_name, "NT", Options(exact)) for exact in (True, False))
    assert on._replace(stages=3) == off
    assert on.stages >= 4


@pytest.mark.parametrize("target_name", ["sm_90", "sm_100"])
def test_untransposed_b_still_fits(target_name):
    assert compile_matmul(target_name, "NN", Options())[0].stages >= 3


def test_conversion_tile_is_counted_only_if_the_layout_needs_it():
    options = Options(config=Config("blackwell", 128, 256, 32, 0))
    (transposed, transposed_model, _), (plain, plain_model, _) = (
        compile_matmul("sm_100", layout, options) for layout in ("NT", "NN")
    )
    assert (transposed_model.conversion_tiles, plain_model.conversion_tiles) == (0, 32 * 256 * 4)
    assert (transposed.stages, plain.stages) == (4, 3)
