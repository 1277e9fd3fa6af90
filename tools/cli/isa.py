"""Collects the report of `tritonkit isa`."""

import contextlib
from collections.abc import Iterator

from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.isa.report import IsaReport
from tritonkit.compiler.optimizer.options import Options


@contextlib.contextmanager
def record_isa(report: IsaReport, options: Options, *, should_run: bool) -> Iterator[None]:
    """Compile each launch for `report.target` and add it to `report`. With `should_run`, also run it on the CPU."""
    require_supported_version()
    # These imports require a supported Triton version, and take seconds.
    import torch

    from tritonkit.compiler.optimizer.listing_collector import ListingCollector
    from tritonkit.compiler.runtime.hooks.activation import activate_tool
    from tritonkit.compiler.runtime.hooks.cuda_emulation.device import emulate_cuda
    from tritonkit.compiler.runtime.hooks.launch import require_no_tool
    from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver

    require_no_tool("read machine code")
    collector = ListingCollector(report, options, should_run)
    with (
        use_virtual_driver(report.target),
        contextlib.nullcontext() if torch.cuda.is_available() else emulate_cuda(report.target),
        activate_tool(collector),
    ):
        yield
