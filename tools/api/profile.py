"""`tritonkit.profile()`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tritonkit.compiler.compat.versions import require_supported_version

if TYPE_CHECKING:
    from tritonkit.compiler.proton.trace import DirectoryPath, Trace


@contextlib.contextmanager
def profile(
    output: DirectoryPath | None = None,
    *,
    target: str | None = None,
    automatic_scopes: bool = False,
    buffer: str = "auto",
    every_program: int | None = None,
    warps: Sequence[int] | None = None,
    parallel_finalize: bool = True,
) -> Iterator[Trace]:
    """Profile every Triton launch made inside the block, on any thread.

    Without a GPU of the architecture `target`, kernels run on the CPU and their times are estimated. With `output`, the
    profile files are saved to that directory when the block exits, even by an exception.
    """
    require_supported_version()
    # These imports require a supported Triton version, and take seconds.

    from tritonkit.compiler.compat.targets import DEFAULT_TARGET, get_target_by_name
    from tritonkit.compiler.performance.estimator import Estimator
    from tritonkit.compiler.proton.options import Options
    from tritonkit.compiler.proton.profiler import Profiler
    from tritonkit.compiler.proton.trace import Trace, ensure_writable_directory
    from tritonkit.compiler.runtime.device import has_matching_gpu
    from tritonkit.compiler.runtime.hooks.dynamo_graphs import dynamo_graph_hooks
    from tritonkit.compiler.runtime.hooks.launch import require_no_tool

    options = Options(
        automatic_scopes, buffer, every_program, None if warps is None else tuple(warps), parallel_finalize
    )
    require_no_tool("profile")
    virtual_target = get_target_by_name(target or DEFAULT_TARGET)
    output_directory = None if output is None else ensure_writable_directory(output)
    tool = Profiler(options) if has_matching_gpu(target) else Estimator(virtual_target)
    trace = Trace(tool.build_report, tool.collect_profiles if isinstance(tool, Profiler) else None)
    try:
        with dynamo_graph_hooks, tool.activate():
            yield trace
    finally:
        if output_directory:
            trace.save(output_directory)
