"""Renders a report as SARIF 2.1.0, which code hosts show as annotations on a pull request."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tritonkit.compiler.findings.records import Finding, LaunchRecord
from tritonkit.compiler.findings.report import Report
from tritonkit.compiler.findings.text import NEAR_GROWTH_FACTOR, describe_access, describe_launch

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_ROOT_ID = "SRCROOT"


def find_source_root() -> Path:
    """Return the root of the Git checkout that contains the working directory, or else the working directory."""
    directory = Path.cwd()
    return next((each for each in (directory, *directory.parents) if (each / ".git").exists()), directory)


def _build_message(text: str) -> dict[str, str]:
    """Return a message whose braces and brackets cannot form a SARIF placeholder or link."""
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}


def _build_location(file: str, line: int, text: str, root: Path) -> dict[str, Any]:
    """Return a location. Its URI is relative if `file` is under `root` and not in an installed package."""
    path = root / file
    artifact = {"uri": path.as_uri()}
    if path.is_relative_to(root) and "site-packages" not in (relative_path := path.relative_to(root)).parts:
        artifact = {"uri": quote(bytes(relative_path)), "uriBaseId": _ROOT_ID}
    physical_location = {"artifactLocation": artifact, "region": {"startLine": line}}
    return {"physicalLocation": physical_location, "message": _build_message(text)}


def _build_stack(launch: LaunchRecord, finding: Finding, root: Path) -> dict[str, Any]:
    frames = [{"location": _build_location(frame.file, frame.line, frame.function, root)} for frame in launch.stack]
    return {"message": _build_message(describe_launch(launch, finding)), "frames": frames}


def _build_result(finding: Finding, root: Path) -> dict[str, Any]:
    """Return the result for `finding`. It is located at its first line in the checkout, which may be a caller's."""
    accesses = [
        _build_location(access.file, access.line, describe_access(access, finding.kind), root)
        for access in finding.accesses
        if access.file and access.line
    ]
    stacks = [_build_stack(launch, finding, root) for launch in finding.launches]
    locations = [*accesses, *(frame["location"] for stack in stacks for frame in stack["frames"])]
    local_locations = [each for each in locations if "uriBaseId" in each["physicalLocation"]["artifactLocation"]]
    return {
        "ruleId": finding.kind.value,
        "level": finding.severity.value,
        "message": _build_message(f"{finding.kernel}: {finding.message}"),
        "locations": (local_locations or locations)[:1],
        "relatedLocations": [location | {"id": index} for index, location in enumerate(accesses)],
        "stacks": stacks,
        "occurrenceCount": max(finding.count, 1),
    }


def render_sarif(report: Report, root: Path, *, show_predictions: bool = False) -> str:
    """Return the SARIF log of `report`, with paths relative to `root`. Unchecked items become notifications."""
    findings = [
        finding
        for finding in report.findings
        if show_predictions or not finding.is_prediction or (finding.growth_factor or 0) <= NEAR_GROWTH_FACTOR
    ]
    rules = [{"id": kind, "shortDescription": {"text": kind}} for kind in sorted({each.kind for each in findings})]
    notifications = [
        {"level": "warning", "message": _build_message(f"unchecked: {item.kernel}: {item.reason}")}
        for item in report.unchecked
    ]
    run = {
        "tool": {"driver": {"name": "tritonkit", "rules": rules}},
        "originalUriBaseIds": {_ROOT_ID: {"uri": root.as_uri().rstrip("/") + "/"}},
        "invocations": [{"executionSuccessful": bool(report.launches), "toolExecutionNotifications": notifications}],
        "results": [_build_result(finding, root) for finding in findings],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"
