"""Static alignment analysis. A misaligned access destroys the CUDA context, so unproven sites are checked at run time.

The proof ignores hints such as `tl.multiple_of`, which may be false. It assumes the divisibility that the kernel's
parameters were specialized for, which a direct launch of a compiled kernel can violate.
"""

from collections.abc import Mapping, Sequence

from tritonkit.compiler.analysis.axis_info import get_axis_info
from tritonkit.compiler.analysis.memory_accesses import AccessKind, PointerAccess, TileAccess
from tritonkit.compiler.analysis.pointer_provenance import find_descriptor_creator
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.disassembly import is_amd
from tritonkit.compiler.gsan.kernel_info import KernelInfo, Site
from tritonkit.compiler.gsan.widths import VECTOR_BYTES, AccessWidths, get_access_widths
from tritonkit.compiler.ir.ops import TensorMapCreateOp
from tritonkit.compiler.ir.types import Kind
from tritonkit.compiler.runtime.tensor_extents import Extent


def get_required_alignment(kernel_info: KernelInfo, widths: AccessWidths, site: Site) -> int:
    """Return the alignment in bytes that each vector of `site` requires. Atomics are not vectorized."""
    is_scalar = site.access.kind is AccessKind.ATOMIC or is_amd(kernel_info.kernel.compiled)
    return site.access.element_type.itemsize if is_scalar else widths.site_bytes[site.index]


class AlignmentAnalysis:
    def __init__(self, kernel_info: KernelInfo) -> None:
        self._kernel_info, self._axis_info = kernel_info, get_axis_info(kernel_info.flow, trust_hints=False)
        parameters = list(enumerate(kernel_info.module.kernel.get_body().args))
        self._parameter_divisors = [
            (position, divisor)
            for position, parameter in parameters
            if (position in kernel_info.accessed_arguments and parameter.type.kind is Kind.POINTER)
            or parameter.type.kind is Kind.INT
            if (divisor := self._axis_info[parameter].get_divisor()) > 1
        ]
        self._unproven_sites = tuple(site.index for site in kernel_info.sites if not self._is_aligned(site))
        self.unaligned_row_stores = tuple(
            site.index for site in kernel_info.sites if self._may_have_unaligned_rows(site)
        )
        """The TMA stores through a kernel-created descriptor whose rows may not be a multiple of 16 bytes."""

    def _is_aligned(self, site: Site) -> bool:
        access, itemsize = site.access, site.access.element_type.itemsize
        if isinstance(access, TileAccess):
            return not access.coordinates or self._is_tile_aligned(access)
        widths, pointer_info = get_access_widths(self._kernel_info), self._axis_info[access.pointer]
        if (required := get_required_alignment(self._kernel_info, widths, site)) == itemsize:
            return itemsize == 1 or (not site.has_unknown_provenance and pointer_info.get_divisor(itemsize) >= itemsize)
        axis = pointer_info.axes[widths.get_layout(access).get_contiguous_registers()[0]]
        return not site.has_unknown_provenance and min(axis.contiguity * itemsize, axis.divisibility) >= required

    def _find_creators(self, access: TileAccess) -> list[TensorMapCreateOp]:
        """Return the ops that may have created the descriptor of `access`."""
        creators = filter(None, map(find_descriptor_creator, self._kernel_info.flow.find_roots(access.descriptor)))
        return list(map(TensorMapCreateOp, creators))

    def _is_tile_aligned(self, access: TileAccess) -> bool:
        divisors = [self._axis_info[access.coordinates[-1]].get_divisor() * access.element_type.itemsize]
        for creator in self._find_creators(access):
            divisors += [self._axis_info[value].get_divisor() for value in (creator.base, *creator.strides)]
        return min(divisors) >= VECTOR_BYTES

    def _may_have_unaligned_rows(self, site: Site) -> bool:
        if isinstance(access := site.access, PointerAccess) or access.kind is AccessKind.LOAD:
            return False
        row_lengths = (creator.shape[0] for creator in self._find_creators(access))
        return any(
            self._axis_info[length].get_divisor() * access.element_type.itemsize < VECTOR_BYTES
            for length in row_lengths
        )

    def find_unproven_sites(self, extents: Mapping[int, Extent], scalar_arguments: Sequence[int]) -> tuple[int, ...]:
        """Return the sites that need an alignment check: all of them if an argument violates its specialization."""
        for position, divisor in self._parameter_divisors:
            if (extents[position].start if position in extents else scalar_arguments[position]) % divisor:
                return tuple(range(len(self._kernel_info.sites)))
        return self._unproven_sites


get_alignment_analysis = cache_per_kernel(AlignmentAnalysis)
