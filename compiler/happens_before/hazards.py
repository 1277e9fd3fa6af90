"""The events of a replay, and the ordering errors (hazards) between them."""

from collections.abc import Hashable
from typing import NamedTuple

from tritonkit.compiler.findings.records import Kind, Severity


class Event(NamedTuple):
    """One execution of the op `site`. `action` is its name in a finding, and `region` is the memory it accesses."""

    site: Hashable
    action: str
    region: Hashable


ANONYMOUS_EVENT = Event(None, "", None)
"""Replaces every event in a snapshot. Events affect only a hazard's description."""


class Hazard(NamedTuple):
    kind: Kind
    message: str
    events: tuple[Event, ...]
    severity: Severity = Severity.ERROR


class FatalHazardError(Exception):
    """A hazard after which the hardware's behavior is undefined, so that later events cannot be checked."""

    def __init__(self, message: str, *events: Event, kind: Kind = Kind.BARRIER_MISUSE) -> None:
        self.hazard = Hazard(kind, message, events)
