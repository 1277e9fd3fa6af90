"""Collects the gains that `tritonkit optimize` prints."""

import contextlib
from collections.abc import Iterator

from tritonkit.compiler.compat.targets import DEFAULT_TARGET, get_target_by_name
from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.isa.report import IsaReport, KernelListing
from tritonkit.compiler.optimizer.gains import MeasuredListing
from tritonkit.compiler.optimizer.options import Options, Policy
from tritonkit.tools.checker.output import print_diagnostic
from tritonkit.tools.cli.isa import record_isa


@contextlib.contextmanager
def record_gains(options: Options, policy: Policy) -> Iterator[KernelListing]:
    """Optimize each launch and add it to the yielded listing. Without a GPU, run the plain kernel on the CPU."""
    require_supported_version()
    # These imports require a supported Triton version, and take seconds.
    import torch

    from tritonkit.compiler.optimizer.handler import OptimizingHandler, optimize_launches
    from tritonkit.compiler.optimizer.launcher import KernelLauncher

    if torch.cuda.is_available():
        listing, launchers = MeasuredListing(), list[KernelLauncher]()
        with optimize_launches(OptimizingHandler(options, policy, launchers)):
            yield listing
        if any(launcher.is_compiling for launcher in launchers):
            print_diagnostic("tritonkit: waiting for the variants that are still being compiled")
        for launcher in launchers:
            launcher.add_to_listing(listing)
    else:
        print_diagnostic(f"tritonkit: there is no GPU, so kernels are compiled for {DEFAULT_TARGET} and run on the CPU")
        with record_isa(report := IsaReport(get_target_by_name(DEFAULT_TARGET)), options, should_run=True):
            yield report
