"""Builds a kernel's tree of scopes, and the points at which the clock is read, from its scope markers.

A point that executes once stores its reading in its own word of the warp's summary. A repeated point subtracts its
reading from the total word of each scope that it enters, and adds it to that of each scope that it exits. Totals are
therefore exact even if the records of individual calls are dropped.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tritonkit.compiler.analysis.partitions import get_partitions
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.errors import UnbalancedScopes, UnsupportedKernel
from tritonkit.compiler.ir.locations import SourceLine
from tritonkit.compiler.ir.nodes import Block, Module, Op
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.proton.placement import MARKER

START_TIME_WORD, END_TIME_WORD = 1, 2
"""Summary words that hold readings of the device-wide timer. The tag of the first is the multiprocessor id."""

TAG_SHIFT = 48
"""A tagged word has a clock reading below this bit and a tag above it. The tag of a record is its point index."""

MAX_POINTS = 1024
_ZERO_COST_OPS = ("arith.constant", "tt.splat", "ttg.memdesc_index", "ttg.memdesc_trans", "ttg.memdesc_subslice")


class Scope(NamedTuple):
    name: str
    parent: int | None  # None for the root scope of a partition.
    source: SourceLine | None


@dataclass
class Point:
    """One reading of the clock, shared by all markers that have only `_ZERO_COST_OPS` between them."""

    open_scopes: tuple[int, ...]  # The scopes open before the point. They include the cost of its reading.
    entered: list[int] = field(default_factory=list)
    exited: list[int] = field(default_factory=list)
    is_repeated: bool = False
    word: int = 0  # The summary word that holds its reading or, if `is_repeated`, its execution count.


@dataclass
class TraceSchema:
    """The metadata that the host needs to decode a trace buffer."""

    scopes: list[Scope] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    summary_words: int = 3
    total_words: dict[int, int] = field(default_factory=dict)  # By scope, for those with a repeated point.

    def allocate_word(self) -> int:
        self.summary_words += 1
        return self.summary_words - 1


def can_restart(entry: Block, module: Module) -> bool:
    """Return whether `entry` begins a worker partition whose warps may be started more than once."""
    specialization_count = sum(op.has_trait(Trait.WARP_SPECIALIZE) for op in module.top.walk())
    is_in_loop = any(outer.has_trait(Trait.LOOP) for outer in entry.parent.iter_ancestors())
    return entry is not module.kernel.get_body() and (is_in_loop or specialization_count > 1)


OpenScopes = tuple[int, ...]


class ScopeAnalysis:
    """Builds `schema` by tracking the open scopes along every control-flow path of `module`.

    Raises `UnbalancedScopes` unless every path enters and exits its scopes in pairs. With `merge_points=False`, each
    marker gets its own point.
    """

    def __init__(self, kernel: Kernel, module: Module, *, merge_points: bool = True) -> None:
        self._kernel, self._module, self._merge_points = kernel, module, merge_points
        self.schema = TraceSchema()
        self.anchors: dict[Op, int] = {}  # Op -> the index of the point that is read just before it.
        self._scope_indices: dict[tuple[str, int | None], int] = {}
        self._exited_scopes: set[int] = set()
        self._counter_words: dict[Block, int] = {}
        self._visited_functions: set[Op] = set()
        for index, region in enumerate(get_partitions(module)):
            self._visit_partition(index, region)
        for index, scope in enumerate(self.schema.scopes):
            if scope.parent is not None and index not in self._exited_scopes:
                raise self._build_unbalanced_error(
                    f"scope {scope.name!r} is never left", scope.source, "add its exit_scope"
                )
        for point in self.schema.points:
            for scope_index in (point.entered + point.exited) * point.is_repeated:
                self.schema.total_words[scope_index] = (
                    self.schema.total_words.get(scope_index) or self.schema.allocate_word()
                )
        if len(self.schema.points) > MAX_POINTS:
            raise UnsupportedKernel(f"it has more than {MAX_POINTS} scope edges: unroll less, or use fewer scopes")

    def _build_unbalanced_error(self, problem: str, source: SourceLine | None, remedy: str) -> UnbalancedScopes:
        location = f" at {source.file}:{source.line}" if source else ""
        return UnbalancedScopes(f"in {self._kernel.name}, {problem}{location}: {remedy}")

    def _get_source_line(self, op: Op) -> SourceLine | None:
        return self._kernel.get_source_line(op, self._module)

    def _get_or_add_scope(self, name: str, parent: int | None, source: SourceLine | None) -> int:
        if (name, parent) not in self._scope_indices:
            self._scope_indices[name, parent] = len(self.schema.scopes)
            self.schema.scopes.append(Scope(name, parent, source))
        return self._scope_indices[name, parent]

    def _visit_partition(self, partition_index: int, region: list[Block]) -> None:
        entry, is_repeated = region[0], can_restart(region[0], self._module)
        lines = filter(None, map(self._get_source_line, [entry.parent] if partition_index == 0 else entry.ops))
        root = self._get_or_add_scope(
            f"partition {partition_index}" if partition_index else self._kernel.name, None, next(lines, None)
        )
        self._get_or_add_point(entry.ops[0], (), is_repeated).entered.append(root)
        for exit_op, open_scopes in self._visit_region(region, (root,), is_repeated):
            # A return exits every open scope.
            self._get_or_add_point(exit_op, open_scopes, is_repeated).exited += open_scopes

    def _get_or_add_point(self, op: Op, open_scopes: OpenScopes, is_repeated: bool) -> Point:
        block = op.parent
        assert block
        for preceding_op in reversed(block.ops[: block.ops.index(op) + 1]):
            if preceding_op is not op and not (self._merge_points and preceding_op.name in (MARKER, *_ZERO_COST_OPS)):
                break
            if preceding_op in self.anchors:
                return self.schema.points[self.anchors[preceding_op]]
        if is_repeated and block not in self._counter_words:
            self._counter_words[block] = self.schema.allocate_word()
        self.anchors[op] = len(self.schema.points)
        self.schema.points.append(
            Point(
                open_scopes, is_repeated=is_repeated, word=self._counter_words.get(block) or self.schema.allocate_word()
            )
        )
        return self.schema.points[-1]

    def _visit_region(self, blocks: list[Block], scopes: OpenScopes, is_repeated: bool) -> list[tuple[Op, OpenScopes]]:
        """Return each terminator that exits the region, with the scopes that are open at it."""
        entry_scopes, worklist, exits = {blocks[0]: scopes}, [blocks[0]], []
        for block in worklist:
            scopes = entry_scopes[block]
            for op in block.ops:
                scopes = self._visit_op(op, scopes, is_repeated)
            for successor in block.ops[-1].successors:
                worklist += [successor] * (successor not in entry_scopes)
                self._join_paths(block.ops[-1], entry_scopes.setdefault(successor, scopes), scopes)
            exits += [(block.ops[-1], scopes)] * (not block.ops[-1].successors)
        return exits

    def _join_paths(self, op: Op, *alternatives: OpenScopes) -> OpenScopes:
        """Return the open scopes where `alternatives` merge at `op`. Raise `UnbalancedScopes` if they differ."""
        for scope in sorted({scope for a in alternatives for b in alternatives for scope in set(a) - set(b)}):
            name, _, source = self.schema.scopes[scope]
            problem = f"scope {name!r} is open on only some paths through the code"
            raise self._build_unbalanced_error(
                problem, self._get_source_line(op) or source, "enter and leave it in the same block"
            )
        return alternatives[0]

    def _visit_op(self, op: Op, scopes: OpenScopes, is_repeated: bool) -> OpenScopes:
        def get_exit_scopes(
            blocks: list[Block], start: OpenScopes = scopes, repeats: bool = is_repeated
        ) -> list[OpenScopes]:
            return [end for _, end in self._visit_region(blocks, start, repeats)] if blocks else [start]

        match op.name:
            case "proton.record":
                return self._visit_marker(op, scopes, is_repeated)
            case _ if op.has_trait(Trait.IF):
                return self._join_paths(op, *get_exit_scopes(op.regions[0]), *get_exit_scopes(op.regions[1]))
            case _ if op.has_trait(Trait.LOOP):
                return self._join_paths(
                    op, scopes, *(end for region in op.regions for end in get_exit_scopes(region, repeats=True))
                )
            case _ if op.has_trait(Trait.WARP_SPECIALIZE):
                return get_exit_scopes(op.regions[0])[0]
            case _ if op.has_trait(Trait.CALL):
                function = self._module.get_callee(op)
                if function not in self._visited_functions:  # Its scopes are listed under its first caller.
                    self._visited_functions.add(function)
                    self._join_paths(op, scopes, *get_exit_scopes(function.regions[0], repeats=True))
        if op.regions and (marker := next((inner for inner in op.walk() if inner.name == MARKER), None)):
            raise self._build_unbalanced_error(
                "a scope is inside a combine function", self._get_source_line(marker), "move it outside"
            )
        return scopes

    def _visit_marker(self, op: Op, scopes: OpenScopes, is_repeated: bool) -> OpenScopes:
        name = op.get_string("name")
        open_scope = next((scope for scope in scopes[1:] if self.schema.scopes[scope].name == name), None)
        if op.get_flag("isStart") == (open_scope is not None):
            problem = f"scope {name!r} is " + ("left while it is not open" if open_scope is None else "entered twice")
            raise self._build_unbalanced_error(
                problem, self._get_source_line(op), "pair each enter_scope with one exit_scope"
            )
        point = self._get_or_add_point(op, scopes, is_repeated)
        if open_scope is None:
            point.entered.append(self._get_or_add_scope(name, scopes[-1], self._get_source_line(op)))
            return *scopes, point.entered[-1]
        point.exited.append(open_scope)
        self._exited_scopes.add(open_scope)
        return tuple(scope for scope in scopes if scope != open_scope)
