"""Target queries and kernel setup that a kernel library needs before it launches."""

from typing import Any

import torch
from triton.runtime import driver

from tritonkit.compiler.compat.targets import Target, get_target_by_name
from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.errors import UnsupportedSetup
from tritonkit.compiler.runtime.virtual_driver import VirtualDriver

_TMA_TF32 = 11  # CU_TENSOR_MAP_DATA_TYPE_TFLOAT32


def get_virtual_driver() -> VirtualDriver | None:
    """Return the active driver if it is a `VirtualDriver`, as it is under the CPU executor, or else None."""
    return driver._active if type(driver._active) is VirtualDriver else None


def has_matching_gpu(target: str | None) -> bool:
    """Return whether an NVIDIA GPU is present and, if `target` is given, has that architecture.

    Counting devices does not initialize CUDA, so the script may still select its devices or fork.
    """
    if torch.version.hip or not torch.cuda.device_count():
        return False
    named_target = target and get_target_by_name(target)
    return not named_target or (
        not named_target.is_amd and divmod(named_target.capability, 10) == torch.cuda.get_device_capability()
    )


def get_current_target() -> Target:
    """Return the real or virtual GPU that a launch would run on."""
    require_supported_version()
    if virtual_driver := get_virtual_driver():
        return virtual_driver._target
    if torch.version.hip:
        raise UnsupportedSetup("an NVIDIA GPU is required, but torch is built for AMD (ROCm)")
    properties: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
    resources = (
        properties.multi_processor_count,
        properties.max_threads_per_multi_processor,
        properties.shared_memory_per_block_optin,
    )
    return Target(f"sm_{properties.major}{properties.minor}", properties.name, *resources)


def precompute_cache_keys(*kernels: Any) -> None:
    """Compute the cache keys of `kernels` in a fixed order.

    The keys of kernels that share helper functions depend on which is hashed first, which causes disk cache misses.
    """
    for kernel in kernels:
        _ = kernel.cache_key


def enable_tf32_rounding(compiled: Any) -> None:
    """Make TMA round every fp32 value that `compiled` loads to TF32. The tensor cores would truncate instead."""
    for descriptor in compiled.metadata.tensordesc_meta:
        descriptor["elem_type"] = _TMA_TF32
