"""`tritonkit.check()`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tritonkit.compiler.findings.report import Report
from tritonkit.compiler.findings.text import render_report
from tritonkit.tools.checker.options import CheckOptions
from tritonkit.tools.checker.output import print_diagnostic
from tritonkit.tools.checker.sarif_file import SarifFile
from tritonkit.tools.checker.settings import Settings


@contextlib.contextmanager
def check(target: str | None = None, *, quiet: bool = False, **keywords: Any) -> Iterator[Report]:
    """Check every Triton launch made inside the block, on any thread and in child processes.

    Kernels run instrumented on the GPU. Without a GPU, or if `target` (such as "sm_80") is not the GPU's architecture,
    they are compiled for `target` and run on the CPU. Unless `quiet`, a report with findings or unchecked items is
    printed to standard error when the block exits. With `show_predictions` it lists every predicted overflow, whatever
    its growth factor.

    `kernels` holds globs of the kernel names to check, and `error` globs of the kinds whose warnings become errors.
    `suppressions` is a file of known findings. `sarif` is a file to which the findings are written. `save` is a
    directory in which to save each launch that produces a new finding. `check_values`, `predict_overflow`,
    `merge_shadow_updates` and `skip_alias_matrix` default to True.
    """
    options = CheckOptions(target, **keywords)
    settings = Settings.from_options(options)
    from tritonkit.tools.checker.session import open_session  # Import only after the Triton version check.

    sarif_file = SarifFile(options.sarif, show_predictions=options.show_predictions)

    def output_report(report: Report, status: int = 0, *, is_quiet: bool = False) -> int:
        if not is_quiet and (report.findings or report.unchecked):
            print_diagnostic(
                render_report(
                    report, show_predictions=options.show_predictions, predictions_option="show_predictions=True"
                )
            )
        sarif_file.write(report)
        return status

    # After `os._exit` or `os.exec*` the caller cannot read the report, so it is printed even if `quiet`.
    with open_session(settings, output_report) as session:
        try:
            yield session.report
        finally:
            if session.owns_report:
                session.close()
                output_report(session.report, is_quiet=quiet)
