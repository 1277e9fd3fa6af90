"""Suppression of known findings, by a `# tritonkit: ignore` comment on one of their lines or by a rule in a file."""

from __future__ import annotations

import linecache
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from tritonkit.compiler.errors import TritonkitError
from tritonkit.compiler.findings.records import Finding, Kind

_IGNORE_COMMENT = re.compile(r"#\s*tritonkit:\s*ignore(?:\s*\[(.*?)\]|(?![\w\[]|\s*\[))")


class SuppressionRule(NamedTuple):
    """One line of a suppression file. Each field is a glob. `location` matches the end of `file` or `file:line`."""

    kind: str
    kernel: str = "*"
    location: str = "*"

    def matches_finding(self, finding: Finding) -> bool:
        locations = [
            text for access in finding.accesses for text in (access.file or "", f"{access.file}:{access.line}")
        ]
        is_location_match = any(fnmatchcase(f"/{location}", f"*/{self.location}") for location in locations or [""])
        return (
            is_location_match
            and fnmatchcase(finding.kind.value, self.kind)
            and fnmatchcase(finding.kernel, self.kernel)
        )


def match_kinds(pattern: str, origin: str) -> list[Kind]:
    """Return the kinds that the glob `pattern` matches. If there is none, raise a `TritonkitError` naming `origin`."""
    if not (kinds := [kind for kind in Kind if fnmatchcase(kind.value, pattern)]):
        raise TritonkitError(f"{origin}: {pattern!r} is no kind of finding: use one of {', '.join(Kind)}, or *")
    return kinds


def read_rules(path: str | Path) -> tuple[SuppressionRule, ...]:
    """Parse the suppression file at `path`. Raise `TritonkitError` if it is unreadable or names an unknown kind."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise TritonkitError(f"cannot read the suppressions in {str(path)!r}: {reason}") from None
    rules = []
    for line_number, line in enumerate(lines, 1):
        if fields := re.sub(r"(^|\s)#.*", "", line).strip().split(maxsplit=2):
            match_kinds(fields[0], f"{path}:{line_number}")
            rules.append(SuppressionRule(*fields))
    return tuple(rules)


def is_suppressed(finding: Finding, rules: tuple[SuppressionRule, ...]) -> bool:
    lines = (linecache.getline(access.file or "", access.line or 0) for access in finding.accesses)
    for comment in filter(None, map(_IGNORE_COMMENT.search, lines)):
        if comment[1] is None or finding.kind.value in re.split(r"[\s,]+", comment[1]):
            return True
    return any(rule.matches_finding(finding) for rule in rules)
