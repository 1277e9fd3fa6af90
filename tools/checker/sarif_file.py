"""The file that the `sarif` option names."""

import os

from tritonkit.compiler.findings.report import Report
from tritonkit.compiler.findings.sarif import find_source_root, render_sarif
from tritonkit.tools.checker.output import is_regular_path, write_report


class SarifFile:
    """Resolves its paths when it is created, because the script may change directory. Without a path it is a no-op."""

    def __init__(self, path: str | os.PathLike[str] | None, *, show_predictions: bool) -> None:
        self._show_predictions = show_predictions
        self._paths = (os.path.abspath(path), find_source_root()) if path else None
        self.write_partial(Report())  # Detects an unwritable path at once, and replaces a stale log.

    def write(self, report: Report) -> None:
        if self._paths:
            path, root = self._paths
            write_report(path, render_sarif(report, root, show_predictions=self._show_predictions), "--sarif")

    def write_partial(self, report: Report) -> None:
        """Write `report` unless the file is a pipe or a device, whose contents cannot be replaced."""
        if self._paths and is_regular_path(self._paths[0]):
            self.write(report)
