"""The launch handler of `optimize`, and the hooks that it needs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from triton.runtime.autotuner import Autotuner

from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.optimizer.launcher import KernelLauncher, tuning_state
from tritonkit.compiler.optimizer.options import Options, Policy
from tritonkit.compiler.runtime.dispatch.jit_function import BoundHandler
from tritonkit.compiler.runtime.hooks.dispatch import dispatch_hooks
from tritonkit.compiler.runtime.hooks.inductor import inductor_hooks
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.compiler.runtime.patching import SharedContext, hook_function, patch_on_import


class OptimizingHandler:
    """Passes each launch to the `KernelLauncher` of its kernel. If `launchers` is a list, it receives each of those."""

    def __init__(self, options: Options, policy: Policy, launchers: list[KernelLauncher] | None = None) -> None:
        self.options, self.policy, self.launchers = options, policy, launchers

    def __call__(self, launch: Launch) -> None:
        get_kernel_launcher(launch.kernel, self).launch(launch)

    def bind_kernel(self, kernel: Kernel) -> BoundHandler:
        return get_kernel_launcher(kernel, self).launch_natively


get_shared_handler = functools.cache(OptimizingHandler)  # Blocks with equal settings share variants and timings.


@cache_per_kernel
def get_kernel_launcher(kernel: Kernel, handler: OptimizingHandler) -> KernelLauncher:
    launcher = KernelLauncher(kernel, handler.options, handler.policy)
    if handler.launchers is not None:
        handler.launchers.append(launcher)
    return launcher


def _time_candidate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    was_active, tuning_state.is_active = tuning_state.is_active, True
    try:
        return original(*args, **kwargs)
    finally:
        tuning_state.is_active = was_active


@SharedContext
@contextlib.contextmanager
def _optimizer_hooks() -> Iterator[None]:
    with (
        hook_function(Autotuner, "_bench", _time_candidate),
        patch_on_import(
            "torch._inductor.runtime.triton_heuristics",
            lambda module: hook_function(module.CachingAutotuner, "bench", _time_candidate),
        ),
        inductor_hooks,
        dispatch_hooks,
    ):
        yield


@contextlib.contextmanager
def optimize_launches(handler: OptimizingHandler) -> Iterator[None]:
    """Pass to `handler` the launches that no tool intercepts."""
    with intercept_launches(handler, is_default=True), _optimizer_hooks:
        yield
