"""Runs each example of docs/findings.md unmodified, and with its fix applied."""

import contextlib
import re
import runpy

import pytest

import tritonkit
from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.findings.records import Kind
from tritonkit.tests.support.data import get_data_path

PAGE = get_data_path("docs/findings.md").read_text()
PREAMBLE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
EXAMPLES = re.findall(r"^## `([\w-]+)`.*?```python\n(.*?)```.*?```diff\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE)


def test_every_kind_has_an_example():
    assert {kind for kind, *_ in EXAMPLES} == {kind.value for kind in Kind}


@pytest.mark.parametrize("is_fixed", [False, True], ids=["faulty", "fixed"])
@pytest.mark.parametrize(("kind", "script", "diff"), EXAMPLES, ids=[kind for kind, *_ in EXAMPLES])
def test_example(tmp_path, kind, script, diff, is_fixed):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
    assert script.count(old) == 1
    (tmp_path / "example.py").write_text(PREAMBLE + (script.replace(old, new) if is_fixed else script))
    target = "sm_86" if kind == "assertion-failure" else None  # On the GPU it would destroy the CUDA context.
    with tritonkit.check(target=target, quiet=True) as report, contextlib.suppress(*[KernelFailed] * (not is_fixed)):
        runpy.run_path(str(tmp_path / "example.py"))
    assert ({finding.kind for finding in report.findings}, report.unchecked) == (set() if is_fixed else {kind}, [])
