"""Access widths: how many bytes each site accesses as one aligned unit.

The narrowest width in an alias group is its *granule*, the unit of memory that one shadow cell tracks.
"""

from __future__ import annotations

import functools

from tritonkit.compiler.analysis.axis_info import get_axis_info
from tritonkit.compiler.analysis.memory_accesses import PointerAccess, TileAccess
from tritonkit.compiler.analysis.pointer_provenance import find_descriptor_creator
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.gsan.kernel_info import AliasGroup, KernelInfo
from tritonkit.compiler.ir.layout import SCALAR, Layout
from tritonkit.compiler.ir.nodes import Value
from tritonkit.compiler.ir.ops import TensorMapCreateOp
from tritonkit.compiler.ir.types import Kind

VECTOR_BYTES = 16  # The widest load or store, and the alignment that TMA requires of bases, strides and coordinates.
MAX_GRANULE_BYTES = 512


class AccessWidths:
    def __init__(self, kernel_info: KernelInfo) -> None:
        self._kernel_info = kernel_info
        self._axis_info = get_axis_info(kernel_info.flow, trust_hints=True)
        pointer_types = [
            site.access.pointer.type for site in kernel_info.sites if isinstance(site.access, PointerAccess)
        ]
        self._layouts = kernel_info.kernel.compute_layouts(
            kernel_info.module, (type for type in pointer_types if type.kind is Kind.TENSOR)
        )
        self.site_bytes = [
            self._compute_vector_bytes(site.access)
            if isinstance(site.access, PointerAccess)
            else self._compute_row_bytes(site.access)
            for site in kernel_info.sites
        ]
        parameters = kernel_info.module.kernel.get_body().args
        self.descriptor_positions = [
            position for position in kernel_info.accessed_arguments if parameters[position].type.kind is Kind.DESCRIPTOR
        ]
        self.get_granule_bytes = functools.cache(self._compute_granule_bytes)

    def get_layout(self, access: PointerAccess) -> Layout:
        return self._layouts.get(access.pointer.type, SCALAR)

    def get_replica_bits(self, access: PointerAccess) -> int:
        """Return the bits of the thread index that distinguish threads holding the same elements of `access`."""
        module = self._kernel_info.module
        return (
            self.get_layout(access).replica_bits
            & module.top.get_integer("ttg.threads-per-warp") * module.get_warp_count(access.op) - 1
        )

    def is_contiguous(self, pointer: Value) -> bool:
        """Return whether the elements of `pointer` are consecutive addresses, and therefore distinct."""
        return any(axis.contiguity == pointer.type.element_count for axis in self._axis_info[pointer].axes)

    def _compute_vector_bytes(self, access: PointerAccess) -> int:
        itemsize = access.element_type.itemsize
        dim, register_count = self.get_layout(access).get_contiguous_registers()
        axis = self._axis_info[access.pointer].axes[dim]
        mask_constancy = self._axis_info[access.mask].axes[dim].constancy if access.mask else register_count
        proven_count = min(axis.contiguity, axis.divisibility // itemsize, mask_constancy)
        return itemsize * max(
            min(max(proven_count, access.op.get_integer("contiguity")), register_count, VECTOR_BYTES // itemsize), 1
        )

    def _compute_row_bytes(self, access: TileAccess) -> int:
        """Return the width of a tile access. A descriptor argument's shape and strides may reduce it at launch."""
        itemsize = access.element_type.itemsize
        if not access.coordinates:  # TDM requires no alignment.
            return itemsize
        limits = [access.descriptor.type.shape[-1] * itemsize, MAX_GRANULE_BYTES]
        limits.append(max(self._axis_info[access.coordinates[-1]].get_divisor() * itemsize, VECTOR_BYTES))
        for creator in filter(None, map(find_descriptor_creator, self._kernel_info.flow.find_roots(access.descriptor))):
            view = TensorMapCreateOp(creator)
            limits += [max(self._axis_info[value].get_divisor(), VECTOR_BYTES) for value in (view.base, *view.strides)]
            limits.append(self._axis_info[view.shape[0]].get_divisor() * itemsize)
        return min(limits)

    def _compute_granule_bytes(self, alias_group: AliasGroup, merge: bool) -> int:
        """Return the narrowest access width in `alias_group` or, without `merge`, its smallest element size."""
        sites = self._kernel_info.sites
        return min(
            self.site_bytes[index] if merge else sites[index].access.element_type.itemsize
            for index in alias_group.site_indices
        )


get_access_widths = cache_per_kernel(AccessWidths)
