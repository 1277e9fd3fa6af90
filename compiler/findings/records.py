"""The data types of a check's results. Their fields are the keys of the JSON report."""

import enum
from dataclasses import dataclass, field, replace
from typing import Any

type Scalar = int | float | str

_MAX_STACKS = 8  # Per finding. Beyond this, a launch is recorded only if its innermost frame is new.


class Kind(enum.StrEnum):
    OUT_OF_BOUNDS = "out-of-bounds"
    OFFSET_OVERFLOW = "offset-overflow"
    GLOBAL_RACE = "global-race"
    STREAM_RACE = "stream-race"
    SHARED_RACE = "shared-race"
    MISSING_FENCE = "missing-fence"
    BARRIER_MISUSE = "barrier-misuse"
    DEADLOCK = "deadlock"
    UNINITIALIZED_READ = "uninitialized-read"
    MISALIGNED_ACCESS = "misaligned-access"
    INVALID_LAUNCH = "invalid-launch"
    ASSERTION_FAILURE = "assertion-failure"
    NAN_ORIGIN = "nan-origin"
    NAN_INPUT = "nan-input"
    FLOAT_OVERFLOW = "float-overflow"
    UNDEFINED_VALUE = "undefined-value"
    INVALID_ASSUMPTION = "invalid-assumption"
    INDEX_OUT_OF_RANGE = "index-out-of-range"
    LAYOUT_MISMATCH = "layout-mismatch"
    AUTOTUNE_MUTATION = "autotune-mutation"
    AUTOTUNE_MISMATCH = "autotune-mismatch"
    SAVED_TENSOR_OVERWRITE = "saved-tensor-overwrite"


_NONFINITE_KINDS = (Kind.NAN_ORIGIN, Kind.NAN_INPUT, Kind.FLOAT_OVERFLOW)
_FAULTY_LOAD_KINDS = (Kind.OUT_OF_BOUNDS, Kind.UNINITIALIZED_READ, Kind.UNDEFINED_VALUE)
_KINDS_WITH_ONE_CAUSE = (*_NONFINITE_KINDS, Kind.UNDEFINED_VALUE, Kind.INVALID_ASSUMPTION, Kind.INDEX_OUT_OF_RANGE)
"""The first access of such a finding is its cause, and the others are one of the paths that the value took."""


class Severity(enum.StrEnum):
    ERROR = "error"
    WARNING = "warning"


@dataclass(frozen=True)
class Access:
    """One operation involved in a finding. A field that is unknown or does not apply is None."""

    file: str | None
    line: int | None
    op: str
    program: tuple[int, int, int] | None = None
    argument: str | None = None
    index: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Frame:
    """One frame of a Python stack."""

    file: str
    line: int
    function: str


@dataclass(frozen=True)
class TensorRecord:
    """A tensor argument of a launch. `allocation` is None if the check did not observe it."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    allocation: Frame | None


@dataclass(frozen=True)
class LaunchRecord:
    """A launch that produced a finding. `scalars` and `tensors` are keyed by parameter name."""

    kernel: str
    number: int  # Counted from 1 in each process.
    replay: int | None  # For a launch in a CUDA graph: the number of the replay, counted from 1.
    grid: tuple[int, int, int]
    stack: tuple[Frame, ...]  # Innermost first.
    scalars: dict[str, Scalar]
    tensors: dict[str, TensorRecord]


@dataclass(frozen=True)
class Finding:
    """One fault. `accesses` and `message` describe its first occurrence, and `count` includes the duplicates."""

    kind: Kind
    severity: Severity
    kernel: str
    message: str
    accesses: tuple[Access, ...]
    count: int = 1
    growth_factor: float | None = None  # For a predicted overflow: the tensor's size at the wrap / its current size.
    launches: tuple[LaunchRecord, ...] = field(default=(), compare=False)  # The first from each call site.
    generated_code: tuple[Frame, ...] = field(default=(), compare=False)  # Inductor's lines for `accesses`.
    zero_inputs: tuple[str, ...] = field(default=(), compare=False)
    """For a NaN or an infinity: the arguments from which an operand that is zero, or nearly so, was computed."""

    @property
    def identity(self) -> tuple[object, ...]:
        """The deduplication key: findings with equal identities are occurrences of one fault."""
        accesses = self.accesses[:1] if self.kind in _KINDS_WITH_ONE_CAUSE else self.accesses
        is_hint = self.kind is Kind.INVALID_ASSUMPTION  # Those of `max_contiguous(multiple_of(...))` fail together.
        locations = frozenset((each.file, each.line, None if is_hint else each.op, each.argument) for each in accesses)
        return self.kind, self.severity, self.kernel, locations

    @property
    def is_prediction(self) -> bool:
        return self.kind is Kind.OFFSET_OVERFLOW and self.severity is Severity.WARNING

    @property
    def is_between_programs(self) -> bool:
        return len({access.program for access in self.accesses}) > 1

    @property
    def is_about_loaded_nan(self) -> bool:
        return self.kind is Kind.NAN_INPUT or (self.kind is Kind.NAN_ORIGIN and self.accesses[0].op == "load")

    @property
    def may_be_consequence(self) -> bool:
        return self.is_about_loaded_nan or self.kind is Kind.MISALIGNED_ACCESS or bool(self.zero_inputs)

    def is_explained_by(self, earlier: "Finding") -> bool:
        """Return whether this finding is a consequence of `earlier`, and so is not reported.

        A NaN spreads to all later launches. A false hint misaligns the accesses of its kernel. The executor fills
        uninitialized shared memory with NaN. A faulty load gives zeros, which a kernel may divide by.
        """
        is_faulty_load = earlier.kind in _FAULTY_LOAD_KINDS and earlier.kernel == self.kernel
        supplies_zero = any(each.op == "load" and each.argument in self.zero_inputs for each in earlier.accesses)
        if is_faulty_load and supplies_zero and earlier.severity in (self.severity, Severity.ERROR):
            return True
        if self.kind is Kind.MISALIGNED_ACCESS:
            is_hint = earlier.kind is Kind.INVALID_ASSUMPTION and earlier.accesses[0].op != "assume"
            return is_hint and earlier.kernel == self.kernel
        if earlier.kind is Kind.UNINITIALIZED_READ:
            return self.kind is Kind.NAN_INPUT and earlier.kernel == self.kernel
        is_cause = self.kind is Kind.NAN_INPUT or not earlier.is_about_loaded_nan
        return self.is_about_loaded_nan and earlier.kind in _NONFINITE_KINDS and is_cause

    def merge(self, duplicate: "Finding") -> "Finding":
        """Return one finding with the sum of both counts and the more important description.

        A race between programs takes priority, since a barrier fixes only a race between threads. Of two predicted
        overflows, the one with the smaller growth factor takes priority.
        """
        is_nearer = (duplicate.growth_factor or 0) < (self.growth_factor or 0)
        kept = duplicate if is_nearer or duplicate.is_between_programs > self.is_between_programs else self
        launches = list(kept.launches)
        for launch in (self if kept is duplicate else duplicate).launches:
            depth = None if len(launches) < _MAX_STACKS else 1
            if all(launch.stack[:depth] != other.stack[:depth] for other in launches):
                launches.append(launch)
        return replace(kept, count=self.count + duplicate.count, launches=tuple(launches))


@dataclass(frozen=True)
class UncheckedItem:
    """A launch, or a part of one, that could not be checked."""

    kernel: str
    reason: str


def parse_launch(fields: dict[str, Any]) -> LaunchRecord:
    tensors = {
        name: TensorRecord(
            tensor["dtype"],
            tuple(tensor["shape"]),
            tuple(tensor["strides"]),
            tensor["allocation"] and Frame(**tensor["allocation"]),
        )
        for name, tensor in fields["tensors"].items()
    }
    stack = tuple(Frame(**frame) for frame in fields["stack"])
    identity = fields["kernel"], fields["number"], fields["replay"]
    return LaunchRecord(*identity, tuple(fields["grid"]), stack, fields["scalars"], tensors)


def parse_entry(fields: dict[str, Any]) -> Finding | UncheckedItem:
    """Return the finding or unchecked item that the JSON object `fields` encodes."""
    if "reason" in fields:
        return UncheckedItem(**fields)
    accesses = []
    for access in fields["accesses"]:
        program, index = (access[key] if access[key] is None else tuple(access[key]) for key in ("program", "index"))
        accesses.append(Access(access["file"], access["line"], access["op"], program, access["argument"], index))
    kind, severity = Kind(fields["kind"]), Severity(fields["severity"])
    details = fields["kernel"], fields["message"], tuple(accesses), fields["count"], fields.get("growth_factor")
    launches = tuple(map(parse_launch, fields.get("launches", ())))
    generated_code = tuple(Frame(**each) for each in fields.get("generated_code", ()))
    return Finding(kind, severity, *details, launches, generated_code, tuple(fields.get("zero_inputs", ())))
