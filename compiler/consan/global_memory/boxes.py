"""Generates a kernel's *box guard*: code that proves that no conflict candidates of a program overlap in a launch.

The guard computes each access as a box instead of as addresses, for all programs and loop iterations at once. It is
generated once for a kernel and kept in the disk cache, so a launch at a new size reads no IR.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import (
    Access,
    AccessKind,
    PointerAccess,
    TileAccess,
    find_accesses,
    find_opaque_ops,
)
from tritonkit.compiler.analysis.pointer_provenance import (
    UNKNOWN_ORIGIN,
    compute_pointer_origins,
    find_descriptor_creator,
    get_access_origins,
)
from tritonkit.compiler.compat.codegen import compile_function, format_tuple
from tritonkit.compiler.compat.kernel import Grid, Kernel
from tritonkit.compiler.compat.ttir import read_ttir
from tritonkit.compiler.consan.global_memory.affine_tensors import AffineTensor, BoxMask, widen_scalar
from tritonkit.compiler.consan.global_memory.array_code import (
    RUNTIME_FUNCTIONS,
    ArrayWriter,
    EvaluationError,
    Operand,
    get_rank,
)
from tritonkit.compiler.consan.global_memory.conflict_candidates import ConflictCandidates
from tritonkit.compiler.consan.global_memory.rectangles import Rectangles, may_overlap
from tritonkit.compiler.consan.global_memory.value_translation import BranchTranslator, ValueTranslator
from tritonkit.compiler.consan.proof.guards import Guard
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.nodes import Block, Module, Op, Value
from tritonkit.compiler.ir.ops import TensorMapCreateOp, Trait
from tritonkit.compiler.ir.types import Kind

_MAX_CACHE_ENTRIES = 4096
_DESCRIPTOR_OP_KINDS = {
    "tt.descriptor_load": AccessKind.LOAD,
    "tt.descriptor_store": AccessKind.STORE,
    "tt.descriptor_reduce": AccessKind.ATOMIC,
}


class _NotABoxError(Exception):
    pass


class BoxGuards(NamedTuple):
    """The sources of a kernel's guards, each "" if there is none. A launch needs to pass only one."""

    scalar_guard: str = ""
    """It takes loaded values as unknown."""
    memory_guard: str = ""
    """It reads the tensors that addresses depend on, which waits for the device."""
    memory_pairs: Sequence[Sequence[int]] = ()
    """The pairs of an argument that `memory_guard` reads and one that the kernel writes. They must not overlap."""


class _AccessGroups(NamedTuple):
    """Accesses with the indices of their groups, and the pairs of groups whose accesses must not overlap."""

    module: Module
    group_indices: dict[Access, int]
    conflicting_groups: set[tuple[int, int]]


def _group_lowered_accesses(candidates: ConflictCandidates) -> _AccessGroups:
    """Group the accesses by their classes. In a cluster, an access has one class for each block."""
    classes_by_access = {access: tuple(classes) for access, classes in candidates.classes_by_access.items()}
    groups, conflicts = list(dict.fromkeys(classes_by_access.values())), candidates.get_candidates_by_class(frozenset())
    conflicting_groups = {
        (first_index, second_index)
        for first_index, first in enumerate(groups)
        for second_index, second in enumerate(groups)
        if any(other in second for access_class in first for other in conflicts.get(access_class, ()))
    }
    group_indices = {access: groups.index(classes) for access, classes in classes_by_access.items()}
    return _AccessGroups(candidates.module, group_indices, conflicting_groups)


def _group_source_accesses(kernel: Kernel, conflicting_origins: set[int]) -> _AccessGroups:
    """Group the accesses of the kernel's TTIR by origin and kind. Any two of one origin conflict, except two loads.

    TTIR has the same accesses as TTGIR, but its loop nests are neither flattened nor pipelined.
    """
    module = read_ttir(kernel)
    flow, accesses = Flow(module), find_accesses(module)
    for op in find_opaque_ops(module):
        if not (kind := _DESCRIPTOR_OP_KINDS.get(op.name)):
            raise _NotABoxError
        coordinates = op.operands[1 + (kind is not AccessKind.LOAD) :]
        accesses.append(TileAccess(op, kind, op.operands[0], coordinates, op.operands[0]))
    pointer_origins, group_indices = compute_pointer_origins(flow), dict[Access, int]()
    for access in accesses:
        origins = get_access_origins(flow, pointer_origins, access)
        if not origins or UNKNOWN_ORIGIN in origins or (len(origins) > 1 and origins & conflicting_origins):
            raise _NotABoxError
        group_indices[access] = 2 * min(origins) + (access.kind is not AccessKind.LOAD)
    kind_pairs = (0, 1), (1, 0), (1, 1)
    conflicts = {
        (2 * origin + left, 2 * origin + right) for origin in conflicting_origins for left, right in kind_pairs
    }
    return _AccessGroups(module, group_indices, conflicts)


class _GuardGenerator:
    def __init__(self, groups: _AccessGroups, *, reads_memory: bool) -> None:
        self._groups, self._flow, self._writer = groups, Flow(groups.module), ArrayWriter()
        self._pointer_origins = compute_pointer_origins(self._flow)
        writes = (access for access in groups.group_indices if access.kind is not AccessKind.LOAD)
        self.written_origins = {origin for access in writes for origin in self._get_origins(access)}
        self._root = ValueTranslator(self._flow, self._writer, self._find_constant_loads() if reads_memory else {})
        self._get_translator: Callable[[Block], ValueTranslator] = functools.cache(self._create_translator)

    def _get_origins(self, access: Access) -> frozenset[int]:
        return get_access_origins(self._flow, self._pointer_origins, access) or frozenset([UNKNOWN_ORIGIN])

    def _find_constant_loads(self) -> dict[Op, int]:
        """Return the origin of each scalar integer load from an argument that the kernel does not write."""
        return {
            access.op: min(origins)
            for access in (() if UNKNOWN_ORIGIN in self.written_origins else self._groups.group_indices)
            if access.op.name == "tt.load" and access.op.result.type.kind is Kind.INT
            if len(origins := self._get_origins(access)) == 1 and not origins & {UNKNOWN_ORIGIN, *self.written_origins}
        }

    def _create_translator(self, block: Block) -> ValueTranslator:
        if not block.parent.parent:
            return self._root
        outer = self._get_translator(block.parent.parent)
        is_active = block.parent.has_trait(Trait.IF) and outer.get_activity(block)
        return BranchTranslator(outer, block, is_active) if is_active and is_active.rank > 1 else outer

    def _translate_descriptor(self, access: TileAccess, translate: Callable[[Value], Operand]) -> list[list[Operand]]:
        """Return the base offset, the shape and the byte strides of the descriptor of `access`."""
        parameters, rank = self._groups.module.kernel.get_body().args, len(access.coordinates)
        itemsize, roots = access.descriptor.type.itemsize, self._flow.find_roots(access.descriptor)
        if len(roots) != 1 or rank != len(access.descriptor.type.shape) or access.row_indices:
            raise _NotABoxError
        base: Operand
        if roots[0] in parameters:  # Its shape and strides are the parameters that follow it.
            base, fields = 0, list(map(translate, parameters[parameters.index(roots[0]) + 1 :][: 2 * rank]))
        elif not (op := roots[0].producer) or op.parent not in {
            op.parent for op in (access.op, *access.op.iter_ancestors())
        }:
            raise _NotABoxError
        elif op.name == "tt.make_tensor_descriptor":
            base, *fields = map(translate, op.operands)
        else:
            creator = find_descriptor_creator(roots[0])
            if not creator or sum(user.name == creator.name for user in self._flow.users[op.operands[0]]) > 1:
                raise _NotABoxError
            view = TensorMapCreateOp(creator)  # It lists the dimensions innermost first, without the innermost stride.
            shape, strides = list(map(translate, view.shape)), [itemsize, *map(translate, view.strides)]
            return [[translate(view.base)], shape[::-1], strides[:rank][::-1]]
        return [[base], fields[:rank], [stride * itemsize for stride in fields[rank:]]]

    def _translate_access(self, access: Access, translator: ValueTranslator) -> tuple[AffineTensor, BoxMask]:
        """Return the byte offsets of `access`, and a superset of the elements that it accesses."""

        def translate(value: Value) -> Any:
            if not (result := translator.get_value(value)):
                raise _NotABoxError
            return result if value.type.shape else widen_scalar(result)

        mask = (access.mask and translator.get_value(access.mask)) or BoxMask()
        mask = mask if isinstance(mask, BoxMask) else BoxMask(is_enabled=mask)
        if isinstance(access, PointerAccess):
            address = translate(access.pointer)
            return address if access.pointer.type.shape else AffineTensor(address, {}), mask
        (base,), shape, strides = self._translate_descriptor(access, translate)
        coordinates = list(map(translate, access.coordinates))
        return AffineTensor(sum(map(operator.mul, coordinates, strides), base), dict(enumerate(strides))), BoxMask(
            tuple((dim, 0 - start) for dim, start in enumerate(coordinates)),
            tuple((dim, shape[dim] - start) for dim, start in enumerate(coordinates)),
            mask.is_enabled,
        )

    def _emit_rectangles(self, access: Access, group_index: int) -> str:
        assert access.op.parent
        translator, emit = self._get_translator(access.op.parent), self._writer.emit_value
        if not (is_active := translator.get_activity(access.op.parent)):
            raise _NotABoxError
        address, mask = self._translate_access(access, translator)
        type = access.pointer.type if isinstance(access, PointerAccess) else access.descriptor.type
        is_enabled, start, dimensions = is_active & mask.is_enabled, address.base, []
        for dim, size in enumerate(type.shape):
            low: Operand = 0
            high: Operand = size
            for bound in (bound for bound_dim, bound in mask.lower_bounds if bound_dim == dim):
                low = emit("maximum({}, {})", low, bound)
            for bound in (bound for bound_dim, bound in mask.upper_bounds if bound_dim == dim):
                high = emit("minimum({}, {})", high, bound)
            count, stride = high - low, address.strides.get(dim, 0)
            if size > 1 and get_rank(stride):
                raise _NotABoxError
            is_enabled &= count == size or emit("{} > 0", count)
            if size > 1:
                start += stride * low
                dimensions.append(f"({stride}, {count})")
        itemsize = (type.pointee if type.has_pointers else type).itemsize
        template = f"from_box({group_index}, {{}}, {{}}, {format_tuple(dimensions)}, {itemsize})"
        # Two accesses with equal boxes share the variable, which is then listed twice.
        return emit(template, is_enabled, start).name

    def generate_source(self) -> str:
        names_by_origin, conflicts = defaultdict(list), self._groups.conflicting_groups
        conflicting_indices = {group_index for group_index, _ in conflicts}
        for access, group_index in self._groups.group_indices.items():
            if group_index in conflicting_indices:
                if len(origins := self._get_origins(access)) > 1 or UNKNOWN_ORIGIN in origins:
                    raise _NotABoxError
                names_by_origin[origins].append(self._emit_rectangles(access, group_index))
        tests = (f"may_overlap({format_tuple(names)}, {sorted(conflicts)})" for names in names_by_origin.values())
        return self._writer.format_function_body(f"not ({' or '.join(tests) or False})")


def _find_used_arguments(source: str, function: str = "") -> list[int]:
    return sorted(set(map(int, re.findall(rf"{function}\(arguments\[(\d+)\]", source))))


def _generate_guards(groups: _AccessGroups) -> BoxGuards:
    sources = ["", ""]
    for reads_memory in (False, True):
        generator = _GuardGenerator(groups, reads_memory=reads_memory)
        with contextlib.suppress(_NotABoxError, RecursionError):
            sources[reads_memory] = generator.generate_source()
    read_origins = _find_used_arguments(sources[1], "copy_elements")
    pairs = [(read, written) for read in read_origins for written in sorted(generator.written_origins)]
    return BoxGuards(sources[0], sources[1] if read_origins else "", pairs)


def generate_box_guards(kernel: Kernel, candidates: ConflictCandidates) -> BoxGuards:
    """Return the guards for the launches of `kernel` in which no two of the conflicting arguments overlap."""
    guards = _generate_guards(_group_lowered_accesses(candidates))
    if not guards.scalar_guard:
        with contextlib.suppress(_NotABoxError, UnsupportedKernel):
            origins = {first for first, second in candidates.conflicting_arguments if first == second}
            source_guards = _generate_guards(_group_source_accesses(kernel, origins))
            return source_guards if source_guards.scalar_guard or not guards.memory_guard else guards
    return guards


def compile_box_guard(source: str) -> Guard:
    """Compile a source of `BoxGuards`. It holds only numbers and fixed names, and no text from the kernel."""
    namespace = RUNTIME_FUNCTIONS | {"from_box": Rectangles.from_box, "may_overlap": may_overlap}
    function = compile_function("arguments, grid", source.splitlines() or ["return False"], namespace)

    @np.errstate(all="ignore")
    def evaluate_guard(arguments: Sequence[Any], grid: Grid) -> bool:
        try:
            return bool(function(arguments, grid))
        except (EvaluationError, OverflowError):  # An unsigned argument may not fit in its signed type.
            return False

    if _find_used_arguments(source, "copy_elements"):
        return evaluate_guard
    indices = _find_used_arguments(source)

    def compute_key(arguments: Sequence[Any], grid: Grid) -> tuple[Any, ...]:
        return grid, *[arguments[index] for index in indices]

    return cached(LRUCache[object, bool](_MAX_CACHE_ENTRIES), compute_key)(evaluate_guard)
