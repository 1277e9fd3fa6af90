"""A launch's writes to one argument, kept so that a later reader's finding can name them."""

from dataclasses import dataclass

from tritonkit.compiler.compat.launch_context import LaunchContext, attach_context
from tritonkit.compiler.findings.records import Access, Finding, Kind, Severity
from tritonkit.compiler.gsan.kernel_info import Site
from tritonkit.compiler.gsan.launch_info import LaunchInfo


@dataclass(slots=True, eq=False)
class LaunchWrite:
    launch_info: LaunchInfo
    position: int
    context: LaunchContext | None
    is_reported: bool = False

    @property
    def kernel_name(self) -> str:
        return self.launch_info.kernel_info.kernel.name

    @property
    def sites(self) -> tuple[Site, ...]:
        kernel_info = self.launch_info.kernel_info
        return tuple(kernel_info.sites[index] for index in kernel_info.writing_sites[self.position])

    def describe_stores(self) -> tuple[Access, ...]:
        """Return one `Access` for each source line that writes the argument."""
        describe = self.launch_info.describe_access
        accesses = (describe(site.access.op, str(site.access.kind), position=self.position) for site in self.sites)
        return tuple(dict.fromkeys(accesses))

    def build_warning(self, kind: Kind, message: str, *others: Access, count: int = 1) -> Finding:
        finding = Finding(kind, Severity.WARNING, self.kernel_name, message, (*self.describe_stores(), *others), count)
        return attach_context(finding, self.context)
