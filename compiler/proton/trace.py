"""The object that `tritonkit.profile()` yields."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from tritonkit.compiler.errors import TritonkitError
from tritonkit.compiler.performance.report import PerformanceReport, Skipped
from tritonkit.compiler.proton.formats import hatchet, page, perfetto, table
from tritonkit.compiler.proton.results import KernelProfile

DirectoryPath = str | os.PathLike[str]


def ensure_writable_directory(directory: DirectoryPath) -> Path:
    """Create `directory` if necessary, check that it is writable, and return its absolute path."""
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise TritonkitError(
            f"cannot write to {str(directory)!r} ({error.strerror}): choose another output directory"
        ) from None
    return Path(directory).absolute()


class Trace:
    """The results of a profiling session. Reading them waits for the launches that are still running."""

    def __init__(
        self,
        build_report: Callable[[], PerformanceReport],
        get_profiles: Callable[[], list[KernelProfile]] | None = None,
    ) -> None:
        """`get_profiles` is None if the kernels run on the CPU."""
        self._build_report, self._get_profiles = build_report, get_profiles

    @property
    def report(self) -> PerformanceReport:
        """The counts, times and advice of each kernel."""
        return self._build_report()

    @property
    def kernels(self) -> list[KernelProfile]:
        """The scopes of each compiled variant of a kernel that a GPU ran, in descending order of total time."""
        return self._get_profiles() if self._get_profiles else []

    @property
    def skipped(self) -> list[Skipped]:
        return list(self.report.skipped)

    def table(self) -> str:
        """Return the report, and the totals of each kernel's scopes, as text."""
        return table.render_table(self.report, self.kernels)

    def save(self, output_directory: DirectoryPath) -> list[Path]:
        """Write the HTML page and, on a GPU, the Perfetto trace and the Hatchet tree. Return their paths."""
        directory, kernels = ensure_writable_directory(output_directory), self.kernels
        contents = {directory / "profile.html": page.render_page(self.report, kernels)}
        if self._get_profiles:
            contents[directory / "trace.json"] = perfetto.render_trace(kernels)
            contents[directory / "profile.hatchet"] = hatchet.render_tree(kernels)
        for path, text in contents.items():
            path.write_text(text, encoding="utf-8")
        return list(contents)
