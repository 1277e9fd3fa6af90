"""The interface of a tool that intercepts launches."""

from collections.abc import Callable
from typing import Protocol

from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.errors import (
    KernelFailed,
    TritonkitError,
    UnbalancedScopes,
    UnsupportedKernel,
    UnsupportedSetup,
    describe_error,
)
from tritonkit.compiler.runtime.patching import HandlerStack


class Tool(Protocol):
    def launch(self, launch: Launch) -> None:
        """Run `launch`."""

    def run_trial(self, candidate: Callable[[], None]) -> bool:
        """Run one autotuning candidate under the tool. Return whether timing it uninstrumented is safe and useful."""

    def report_unchecked(self, kernel_name: str, reason: str) -> None:
        """Record work that the tool did not intercept. If the kernel is unknown, `kernel_name` is a description."""


active_tools = HandlerStack[Tool]()


def report_unchecked(kernel_name: str, reason: str) -> None:
    if tool := active_tools.current:
        tool.report_unchecked(kernel_name, reason)


def run_with_fallback(launch: Launch, run: Callable[[Launch], None], run_original: Callable[[Launch], None]) -> None:
    """Call `run`. After an internal error, call `run_original` unless `launch` has started, and report it unchecked.

    Any other error that `run_original` raises is caused by the user's code, and propagates.
    """
    try:
        run(launch)
        return
    except (KernelFailed, UnbalancedScopes, UnsupportedKernel, UnsupportedSetup):
        raise
    except Exception as error:
        reason = describe_error(error)
    try:
        if not launch.has_started:
            run_original(launch)
    except TritonkitError:  # The executor stopped at a fault that the failed tool would have reported.
        report_unchecked(launch.kernel.name, reason)
        raise
    report_unchecked(launch.kernel.name, reason)
