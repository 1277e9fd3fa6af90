"""Installation of all the hooks that a tool needs to intercept launches."""

import contextlib
from collections.abc import Iterator

from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.runtime.hooks.autotuner import autotuner_hooks
from tritonkit.compiler.runtime.hooks.cuda_graphs import graph_hooks, open_captures, record_if_captured
from tritonkit.compiler.runtime.hooks.dispatch import dispatch_hooks
from tritonkit.compiler.runtime.hooks.inductor import inductor_hooks
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.compiler.runtime.hooks.native_launches import native_launch_hooks
from tritonkit.compiler.runtime.memory_pools import call_outside_memory_pool, memory_pool_hooks, pool_state
from tritonkit.compiler.runtime.tool import Tool, active_tools


@contextlib.contextmanager
def activate_tool(tool: Tool) -> Iterator[None]:
    """Send every launch to `tool`, or report it to `tool` as unchecked."""

    def handle_launch(launch: Launch) -> None:
        if open_captures:
            record_if_captured(launch.kernel.name, tool)
        if pool_state.pool:
            call_outside_memory_pool(tool.launch, launch)
        else:
            tool.launch(launch)

    with (
        active_tools.register(tool),
        autotuner_hooks,
        graph_hooks,
        inductor_hooks,
        memory_pool_hooks,
        native_launch_hooks,
        intercept_launches(handle_launch),
        dispatch_hooks,
    ):
        yield
