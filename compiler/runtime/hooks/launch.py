"""The hook that routes kernel launches to a handler.

Triton compiles, caches and loads the original kernel as usual, and only the launch is intercepted. Therefore nothing
that a tool builds can be stored under an original kernel's cache key.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from triton.compiler.compiler import CompiledKernel

from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.errors import UnsupportedSetup
from tritonkit.compiler.runtime.patching import HandlerStack, replace_attribute
from tritonkit.compiler.runtime.reentrancy import disable_dynamo, reentrancy_guard

Handler = Callable[[Launch], None]

_handlers, _default_handlers = HandlerStack[Handler](), HandlerStack[Handler]()
_bypass_flag = ContextVar("bypassed", default=False)
MAX_RETAINED_KERNELS = 4096  # With everything that `cache_per_kernel` has stored in them.
get_kernel = functools.lru_cache(MAX_RETAINED_KERNELS)(Kernel)
_ORIGINAL_RUN = CompiledKernel.run


def is_bypassed() -> bool:
    """Return whether this thread's launches skip the handlers.

    They also do inside `reentrancy_guard`, because a tool's own torch operations may be overridden by Triton kernels.
    """
    return bool(_bypass_flag.get() or reentrancy_guard.depth)


def get_active_handler() -> Handler:
    """Return the function that must run this thread's next launch."""
    if _bypass_flag.get() or reentrancy_guard.depth:  # `is_bypassed`, inlined for speed.
        return Launch.run_original
    return _handlers.current or _default_handlers.current or Launch.run_original


def has_only_default_handler() -> bool:
    return bool(_default_handlers.current and not _handlers.current)


def dispatch_launch(launch: Launch) -> None:
    """Pass `launch` to the active handler. It is looked up each time, because a launcher can outlive its tool."""
    get_active_handler()(launch)


@disable_dynamo
def _call_launcher(compiled: CompiledKernel, x: int, y: int, z: int, stream: int, *launcher_args: Any) -> None:
    grid = int(x), int(y), int(z)
    dispatch_launch(Launch(get_kernel(compiled), grid, stream, launcher_args[2:5], launcher_args[5:]))


def _get_launcher(compiled: CompiledKernel) -> Callable[..., None]:
    launcher = _ORIGINAL_RUN.fget(compiled)
    if isinstance(launcher, functools.partial):  # Triton's stub, which raises for a kernel over a resource limit.
        return launcher
    return functools.partial(_call_launcher, compiled)


def require_no_tool(action: str) -> None:
    """Raise `UnsupportedSetup`, naming `action`, if a tool is active.

    Only one tool can run a launch, so an outer tool would miss the launches of an inner one.
    """
    if _handlers.current:
        raise UnsupportedSetup(f"cannot {action} inside another check or profile: run them one after the other")


@contextlib.contextmanager
def intercept_launches(handler: Handler, *, is_default: bool = False) -> Iterator[None]:
    """Pass every launch, on any thread, to `handler`, which must run it.

    If `is_default` is set, `handler` receives launches only while no non-default handler is registered.
    """
    handlers = _default_handlers if is_default else _handlers
    with handlers.register(handler), replace_attribute(CompiledKernel, "run", property(_get_launcher)):
        yield


@contextlib.contextmanager
def bypass_interception() -> Iterator[None]:
    """Run the original kernel for this thread's launches, without calling a handler."""
    token = _bypass_flag.set(True)
    try:
        yield
    finally:
        _bypass_flag.reset(token)
