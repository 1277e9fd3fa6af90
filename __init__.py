"""Low-overhead race detection, memory checking, profiling and optimization for Triton kernels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tritonkit.compiler.errors import TritonkitError
    from tritonkit.compiler.runtime.autotune_pruning import prune_oversized
    from tritonkit.kernels.experts.op import apply_experts, grouped_matmul
    from tritonkit.kernels.matmul.op import matmul
    from tritonkit.kernels.matmul.precompilation import precompile_matmul
    from tritonkit.kernels.matmul.quantization import quantize_weight
    from tritonkit.kernels.matmul.quantized_weight import QuantizedWeight
    from tritonkit.tools.api.check import check
    from tritonkit.tools.api.optimize import optimize
    from tritonkit.tools.api.profile import profile

__all__ = [
    "QuantizedWeight",
    "TritonkitError",
    "apply_experts",
    "check",
    "grouped_matmul",
    "matmul",
    "optimize",
    "precompile_matmul",
    "profile",
    "prune_oversized",
    "quantize_weight",
]

# Importing any submodule runs this file, so public names are imported lazily, on first access.
_DEFINING_MODULES = {
    "QuantizedWeight": "kernels.matmul.quantized_weight",
    "TritonkitError": "compiler.errors",
    "apply_experts": "kernels.experts.op",
    "check": "tools.api.check",
    "grouped_matmul": "kernels.experts.op",
    "matmul": "kernels.matmul.op",
    "optimize": "tools.api.optimize",
    "precompile_matmul": "kernels.matmul.precompilation",
    "profile": "tools.api.profile",
    "prune_oversized": "compiler.runtime.autotune_pruning",
    "quantize_weight": "kernels.matmul.quantization",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "prune_oversized" or _DEFINING_MODULES[name].startswith(
        "kernels."
    ):  # Importing these uses Triton's private API.
        importlib.import_module(f"{__name__}.compiler.compat.versions").require_supported_version()
    globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)
    return value
