"""What ConSan knows about all launches of a kernel. It is computed once, and kept in the disk cache."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tritonkit.compiler.analysis.memory_accesses import AccessKind
from tritonkit.compiler.analysis.partitions import find_partition
from tritonkit.compiler.analysis.pointer_provenance import UNKNOWN_ORIGIN
from tritonkit.compiler.compat.caching import DiskCacheEntry, compute_source_digest
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.consan.global_memory.boxes import BoxGuards, generate_box_guards
from tritonkit.compiler.consan.global_memory.conflict_candidates import ConflictCandidates
from tritonkit.compiler.consan.global_memory.footprints import FootprintAnalysis
from tritonkit.compiler.consan.global_memory.races import may_publish_without_fence
from tritonkit.compiler.consan.proof.control_flow import ControlFlow
from tritonkit.compiler.consan.proof.prover import prove_kernel
from tritonkit.compiler.consan.sliced_kernel import SlicedKernel
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.happens_before.vector_clock import Engine
from tritonkit.compiler.ir.nodes import Op

type ArgumentPairs = Sequence[Sequence[int]]


class ProofResult(NamedTuple):
    """The default is the result of a kernel that has no events."""

    proof_failure: str = ""
    """Why shared memory is not proved free of hazards, or "" if it is."""
    guard: str = ""
    """The condition on a launch under which the proof holds, or "" if there is none."""
    guarded_pairs: ArgumentPairs = ()
    """The pairs of arguments that must not overlap for the proof to hold."""
    conflicting_pairs: ArgumentPairs | None = ()
    """The pairs of distinct arguments whose overlap creates conflict candidates, or None if any launch has some."""
    box_guards: BoxGuards | None = None
    """The guards that the accesses to a single argument must pass, or None if they are no conflict candidates."""
    assumed_ops: Sequence[str] = ()
    """The `identify_op` of each op that the proof assumes not to overflow."""
    ordered_loops: Sequence[str] = ()
    """The location of each loop whose stop the proof assumes to be at least its start."""
    probed_stores: Sequence[int] = ()
    """The walk index of each store for which GSan's probes can replace the memory guard or the addresses."""
    configuration_indices: Sequence[int] = ()
    """After a failure: the parameters whose values may allow a proof for each combination of them."""

    @property
    def covers_all_launches(self) -> bool:
        return not any(self._replace(assumed_ops=())) and self.conflicting_pairs is not None


def identify_op(op: Op) -> str:
    """Return a key that `op` shares with its copies in other modules of its kernel."""
    return f"{op.name} {op.location} {op.result.type}"


def _find_probed_stores(kernel: Kernel, candidates: ConflictCandidates) -> list[int]:
    """Return the `probed_stores`: none unless the only candidates are partitions' stores, which depend on memory."""
    module, candidates_by_class = candidates.module, candidates.get_candidates_by_class(frozenset())
    origins = frozenset[int]().union(*(access_class.origins for access_class in candidates_by_class))
    classes = {access.op: each for access, each in candidates.classes_by_access.items() if each[0].origins & origins}
    if module is not kernel.module or not all(
        (len(each), each[0].engine, each[0].action) == (1, Engine.THREADS, AccessKind.STORE)
        and find_partition(op, module)
        for op, each in classes.items()
    ):
        return []
    with contextlib.suppress(UnsupportedKernel):
        if not FootprintAnalysis(kernel, candidates_by_class).sliced_kernel.classifier.reads_memory:
            return []
    return [index for index, op in enumerate(module.top.walk()) if op in classes]


def _add_conflicts(kernel: Kernel, result: ProofResult) -> ProofResult:
    """Return `result` with its `conflicting_pairs`, `box_guards` and `probed_stores`."""
    candidates = ConflictCandidates(kernel)
    pairs = candidates.conflicting_arguments
    if any(UNKNOWN_ORIGIN in pair for pair in pairs):
        return result
    if (distinct_pairs := [(first, second) for first, second in pairs if first != second]) == pairs:
        return result._replace(conflicting_pairs=pairs)
    if may_publish_without_fence(kernel, candidates.get_candidates_by_class(frozenset())):
        return result
    guards = generate_box_guards(kernel, candidates)
    stores = [] if guards.scalar_guard else _find_probed_stores(kernel, candidates)
    return result._replace(conflicting_pairs=distinct_pairs, box_guards=guards, probed_stores=stores)


def prove_shared_memory(
    kernel: Kernel, sliced_kernel: SlicedKernel, constant_arguments: Mapping[int, int]
) -> ProofResult:
    """Return a result for the launches with `constant_arguments`. It says nothing about global memory."""
    proof = prove_kernel(sliced_kernel.slice, sliced_kernel.buffers, kernel.is_gluon, constant_arguments)
    assumed_ops = sorted(set(map(identify_op, proof.assumed_ops)))
    return ProofResult(
        proof.failure,
        proof.guard,
        proof.disjoint_pairs,
        None,
        None,
        assumed_ops,
        sorted({loop.location for loop in proof.ordered_loops}),
    )


def compute_proof_result(kernel: Kernel, sliced_kernel: SlicedKernel) -> ProofResult:
    result = _add_conflicts(kernel, prove_shared_memory(kernel, sliced_kernel, {}))
    indices = ControlFlow(sliced_kernel.slice).find_configuration_parameters() if result.proof_failure else ()
    return result._replace(configuration_indices=indices)


class StoredProofResult:
    """The disk cache's entry for the result of one kernel. If the cache is read-only or full, nothing is stored."""

    def __init__(self, kernel: Kernel, constant_arguments: Mapping[int, int] | None = None) -> None:
        compiled = kernel.compiled
        self._key = f"{compute_source_digest()} {compiled.hash} {constant_arguments} {compiled.asm.get('ttgir')}"

    @functools.cached_property
    def _entry(self) -> DiskCacheEntry:
        return DiskCacheEntry("consan_proof_result.json", self._key)

    def exists(self) -> bool:
        try:
            return self._entry.exists()
        except OSError:
            return False

    def get_or_compute(self, compute: Callable[[], ProofResult]) -> ProofResult:
        compute_once = functools.cache(compute)
        try:
            return ProofResult(*json.loads(self._entry.get_or_build(lambda: json.dumps(compute_once()).encode())))
        except OSError:
            return compute_once()
