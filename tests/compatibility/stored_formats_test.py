"""Files that release 0.1.0 wrote or read still load. Never regenerate them: add a directory for each release."""

import json

import pytest

from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.findings.report import Report
from tritonkit.compiler.findings.suppressions import is_suppressed, read_rules
from tritonkit.tests.support.data import get_data_path
from tritonkit.tools.cli.commands import main


def get_released_path(name):
    return get_data_path(f"tests/compatibility/release_0.1.0/{name}")


def load_released_report():
    document, report = json.loads(get_released_path("check_report.json").read_text()), Report()
    report.merge_document(document)
    return document, report


def list_errors(document):
    errors = (finding for finding in document["findings"] if finding["severity"] == "error")
    return [(finding["kind"], finding["count"], finding["accesses"]) for finding in errors]


def test_a_saved_launch_replays_with_the_same_errors(tmp_path):
    version = "{}.{}".format(*require_supported_version())
    if version not in ("3.6", "3.9"):
        pytest.skip(f"no launch was saved with Triton {version}")
    saved_path, report_path = get_released_path(f"launch_triton_{version}.npz"), tmp_path / "report.json"
    assert main(["replay", str(saved_path), "--report", str(report_path)]) == 66
    expected = list_errors(load_released_report()[0])
    assert [kind for kind, *_ in expected] == ["global-race", "out-of-bounds"]
    assert list_errors(json.loads(report_path.read_text())) == expected


def test_a_check_report_keeps_every_field():
    expected, report = load_released_report()
    actual = json.loads(report.to_json())
    assert actual | {"findings": None} == expected | {"findings": None}
    for actual_finding, expected_finding in zip(actual["findings"], expected["findings"], strict=True):
        assert actual_finding.items() >= expected_finding.items()


def test_a_suppression_file_matches_the_same_findings():
    rules = read_rules(str(get_released_path("suppressions.txt")))
    findings = load_released_report()[1].findings
    assert [finding.kind for finding in findings if is_suppressed(finding, rules)] == ["global-race"]
