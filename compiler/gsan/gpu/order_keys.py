"""Computes the order keys of the sync log. See happens_before/release_acquire.py for their meaning."""

from collections.abc import Sequence

from tritonkit.compiler.analysis.clusters import Cluster
from tritonkit.compiler.analysis.spin_loops import emit_updated_value, is_read_only
from tritonkit.compiler.analysis.synchronization import find_enclosing_spin_loop, is_system_scoped
from tritonkit.compiler.gsan.kernel_info import KernelInfo, Site
from tritonkit.compiler.happens_before.release_acquire import DIRECTION_BITS, RecordKind, UpdateDirection
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import MemoryOp
from tritonkit.compiler.ir.types import I32, I64


def _has_integer_elements(site: Site) -> bool:
    return site.access.element_type in (I32, I64)


class OrderKeys:
    """The sites that have an order key.

    An update that both releases and acquires always has one, and the kernel uses its result. The other sites of an
    argument have one if every write to it is a logged release, so that the host knows all the values that it held.
    Reading an unused result can add a barrier, which no clock counts. A *flag*, to which every release stores the same
    constant, needs no result: its key has the value 1 for that constant, and 0 for any other.
    """

    def __init__(self, kernel_info: KernelInfo) -> None:
        self._sync_sites = kernel_info.sync_sites
        sites = [kernel_info.sites[index] for index in self._sync_sites]
        self._flag_values: dict[Op, int | None] = {
            site.access.op: None
            for site in sites
            if site.access.op.name == "tt.atomic_rmw"
            and len(self._sync_sites[site.index]) == 2
            and self._is_update(site)
        }
        writes = [site for site in kernel_info.sites if not is_read_only(site.access.op)]
        if Cluster(kernel_info.module).size > 1 or any(
            len(site.origins) > 1 or site.has_unknown_provenance for site in writes
        ):
            return
        for origins in dict.fromkeys(site.origins for site in sites):
            own_sites, own_writes = ([site for site in each if site.origins == origins] for each in (sites, writes))
            is_private = all(_has_integer_elements(site) and not is_system_scoped(site.access.op) for site in own_sites)
            if is_private and own_writes and all(map(self._is_update, own_writes)):
                flag_value = self._find_flag_value(own_writes)
                if flag_value is not None or all(site.access.op.results for site in own_writes):
                    self._flag_values |= {site.access.op: flag_value for site in own_sites if self._needs_key(site)}

    def _is_update(self, site: Site) -> bool:
        is_release = RecordKind.RELEASE in self._sync_sites.get(site.index, ())
        return is_release and _has_integer_elements(site) and not find_enclosing_spin_loop(site.access.op)

    def _needs_key(self, site: Site) -> bool:
        return self._is_update(site) or RecordKind.ACQUIRE in self._sync_sites[site.index]

    def _find_flag_value(self, writes: Sequence[Site]) -> int | None:
        values = {MemoryOp(site.access.op).value.constant for site in writes}
        only_overwrite = all(not site.is_read and len(self._sync_sites[site.index]) == 1 for site in writes)
        return values.pop() if only_overwrite and len(values) == 1 else None

    def emit_key(self, builder: Builder, op: Op) -> Value | None:
        """Emit the order key of `op`, if it has one. The key is 0 if the value that `op` read does not fit in it."""
        if op not in self._flag_values:
            return None
        view, flag_value = MemoryOp(op), self._flag_values[op]
        if flag_value is not None and not is_read_only(op):
            return builder.constant(UpdateDirection.INCREASED.value, view.value.type.with_element(I64))
        old = view.expected if op.name == "tt.atomic_poll" else op.result
        if flag_value is not None:
            old = builder.cast("arith.extui", builder.compare("eq", old, flag_value), I64)
        new = old if is_read_only(op) else emit_updated_value(builder, op)
        old, new = (builder.cast("arith.extsi", value, I64) for value in (old, new))
        shifted = builder.arith("shli", old, DIRECTION_BITS)
        unchanged, increased = (
            builder.arith("ori", shifted, direction.value)
            for direction in (UpdateDirection.UNCHANGED, UpdateDirection.INCREASED)
        )
        decreased = builder.arith("xori", shifted, -1)  # The complement sets the low bits to `DECREASED`.
        changed = builder.select(builder.compare("sgt", new, old), increased, decreased)
        key = builder.select(builder.compare("eq", new, old), unchanged, changed)
        return builder.select(builder.compare("eq", builder.arith("shrsi", shifted, DIRECTION_BITS), old), key, 0)
