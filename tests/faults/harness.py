"""Assertions that compare a report with the fault markers in a kernel's source.

A *fault marker* is a trailing comment on a line that the report must name. It is either `# fault`, or a comma-separated
list of fault names if the kernel has several faults. Every backend must report exactly the marked lines.
"""

import inspect


def find_marked_lines(*kernels, fault="fault"):
    """Return the numbers of the lines of `kernels` whose marker lists `fault`."""
    lines = set()
    for kernel in kernels:
        source, first_line = inspect.getsourcelines(kernel.fn)
        lines |= {
            line_number
            for line_number, text in enumerate(source, first_line)
            if fault in text.partition("  # ")[2].strip().split(", ")
        }
    return lines


def assert_faults(report, kind, *kernels, buggy=True):
    """Assert that `report` has errors of `kind` on exactly the `# fault` lines, or no finding if not `buggy`."""
    assert report.unchecked == []
    if not buggy:
        assert report.findings == []
        return
    assert {finding.kind for finding in report.errors} == {kind}
    accesses = [access for finding in report.errors for access in finding.accesses]
    assert {access.line for access in accesses} == find_marked_lines(*kernels)
    assert {access.file for access in accesses} == {inspect.getfile(kernel.fn) for kernel in kernels}


def assert_named_fault(report, fault, kind, *kernels):
    """Assert that `report` has findings of `kind` on exactly the lines marked `fault`, or none if `fault` is empty."""
    assert report.unchecked == []
    assert {finding.kind for finding in report.findings} == ({kind} if fault else set())
    reported_lines = {access.line for finding in report.findings for access in finding.accesses}
    assert reported_lines == find_marked_lines(*kernels, fault=fault or "none")
