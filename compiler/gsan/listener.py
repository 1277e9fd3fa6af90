"""Notifications of what GSan sees, with which tests compare its proofs against real executions."""

from typing import Protocol

from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.gsan.kernel_info import Site
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.runtime.patching import HandlerStack


class SanitizerListener(Protocol):
    def on_cpu_launch(self, launch: Launch, launch_info: LaunchInfo) -> None:
        """Handle a launch that the CPU backend is about to run."""

    def on_cpu_access(self, launch_info: LaunchInfo, site: Site, low: int, high: int) -> None:
        """Handle an execution of `site` whose lowest and highest addresses are `low` and `high`."""

    def on_race(self, launch_info: LaunchInfo, site: Site, *, is_between_threads: bool) -> None:
        """Handle a race at `site`, which either backend found."""


listeners = HandlerStack[SanitizerListener]()
