"""The report of one check, with duplicate findings merged."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from tritonkit.compiler.findings.records import Finding, Severity, UncheckedItem, parse_entry

FORMAT_VERSION = 1


class Report:
    """Findings and unchecked items. Reading them calls `flush`, which waits for the launches still running."""

    def __init__(self, flush: Callable[[], None] = lambda: None) -> None:
        self.launches = self.suppressed = 0
        self._flush = flush
        self._findings: dict[object, Finding] = {}
        self._consequences: dict[object, Finding] = {}  # They are not reported, but they explain later findings.
        self._unchecked: dict[UncheckedItem, None] = {}

    def add(self, entry: Finding | UncheckedItem) -> None:
        if isinstance(entry, UncheckedItem):
            self._unchecked[entry] = None
        elif entry.may_be_consequence and any(
            map(entry.is_explained_by, (self._findings | self._consequences).values())
        ):
            if entry.zero_inputs:
                self._consequences[entry.identity] = entry
        elif existing := self._findings.get(entry.identity):
            self._findings[entry.identity] = existing.merge(entry)
        else:
            for identity, finding in list(self._findings.items()):  # The reports of one launch arrive in any order.
                if finding.may_be_consequence and finding.kernel == entry.kernel and finding.is_explained_by(entry):
                    del self._findings[identity]
                    if finding.zero_inputs:
                        self._consequences[identity] = finding
            self._findings[entry.identity] = entry

    def add_launch(self) -> None:
        self.launches += 1

    def add_suppressed(self) -> None:
        self.suppressed += 1

    def take_contents(self) -> "Report":
        """Move all entries and counts to a new report, and return it."""
        contents = Report()
        contents.launches, self.launches = self.launches, 0
        contents.suppressed, self.suppressed = self.suppressed, 0
        contents._findings, self._findings = self._findings, {}
        self._consequences = {}
        contents._unchecked, self._unchecked = self._unchecked, {}
        return contents

    def merge_document(self, document: dict[str, Any]) -> None:
        """Add the entries and counts of `document`, a parsed JSON report."""
        self.launches += document["launches"]
        self.suppressed += document.get("suppressed", 0)
        for fields in (*document["findings"], *document["unchecked"]):
            self.add(parse_entry(fields))

    @property
    def findings(self) -> list[Finding]:
        """Errors first, then warnings, and predicted overflows last."""
        self._flush()
        return sorted(
            self._findings.values(), key=lambda finding: (finding.severity is not Severity.ERROR, finding.is_prediction)
        )

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is Severity.ERROR]

    @property
    def unchecked(self) -> list[UncheckedItem]:
        self._flush()
        return list(self._unchecked)

    def to_json(self) -> str:
        self._flush()
        document: dict[str, Any] = {
            "version": FORMAT_VERSION,
            "launches": self.launches,
            "suppressed": self.suppressed,
            "unchecked": self.unchecked,
            "findings": self.findings,
        }
        return json.dumps(document, default=dataclasses.asdict, indent=2) + "\n"
