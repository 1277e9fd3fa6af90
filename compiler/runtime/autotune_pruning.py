"""Pruning of autotuner configurations that exceed the GPU's resources, before they are fully compiled."""

from typing import Any

from triton.compiler.compiler import max_shared_mem
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

from tritonkit.compiler.compat.resource_usage import compute_resource_usage
from tritonkit.compiler.errors import UnsupportedKernel


def _find_resource_error(
    tuner: Autotuner, config: Any, named_args: dict[str, Any], keywords: dict[str, Any]
) -> OutOfResources | None:
    """Return the error that loading the kernel with `config` would raise, or None if it fits."""
    keywords = keywords | config.all_kwargs()
    if config.pre_hook:  # It may set the block shapes of descriptors.
        config.pre_hook(named_args | keywords)
    try:
        usage = compute_resource_usage(tuner.fn, list(named_args.values()), keywords)
    except CompileTimeAssertionFailure:  # The autotuner skips such configurations itself.
        return None
    if usage.shared_bytes > (limit := max_shared_mem(driver.active.get_current_device())):
        return OutOfResources(usage.shared_bytes, limit, "shared memory")
    if usage.tensor_memory_columns > (limit := 576 if driver.active.get_current_target().arch == 107 else 512):
        return OutOfResources(usage.tensor_memory_columns, limit, "tensor memory")
    return None


def prune_oversized[Tuner](kernel: Tuner) -> Tuner:
    """Make an autotuned `kernel` skip the configurations that need too much shared or tensor memory.

    Apply this decorator above `triton.autotune`. It runs after the kernel's own `early_config_prune`.
    """
    tuner: Any = kernel
    while tuner is not None and not isinstance(tuner, Autotuner):
        tuner = getattr(tuner, "fn", None)
    if tuner is None:
        raise UnsupportedKernel("this kernel has no configurations to prune: put the decorator above `triton.autotune`")
    user_prune = tuner.early_config_prune

    def prune_configs(configs: list[Any], named_args: dict[str, Any], /, **keywords: Any) -> list[Any]:
        configs = list(user_prune(configs, named_args, **keywords) if user_prune else configs)
        errors = [_find_resource_error(tuner, config, named_args, keywords) for config in configs]
        if errors and all(errors):
            raise min(filter(None, errors), key=lambda error: error.required / error.limit)
        return [config for config, error in zip(configs, errors, strict=True) if not error]

    tuner.early_config_prune = prune_configs
    return kernel
