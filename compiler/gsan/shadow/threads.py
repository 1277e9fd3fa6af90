"""The thread cell, which detects races between the threads of one program, and the sites that need it.

Its fields are, from the most significant bit, with the first three positioned as in cells.py:

    | epoch | SHARED | kind | barrier epoch | site | thread | LOADED | value |

The barrier epoch identifies a program and the number of barriers that it has passed. An access exchanges its entry with
the cell's. If both have the same epochs, it either reports a race or writes back a merged entry:

- Different threads conflict unless they perform the same operation, as programs do in cells.py. SHARED then records
  that several threads performed it. A SHARED entry keeps its site, which races with a later write by any thread.
- A warp's load is ordered before its own later write, so loads are distinguished by warp, not by thread.
- Of one thread's different operations, the one with the largest kind is kept. LOADED records that its warp loaded the
  granule first, and two different writes leave a value that is unique to the thread.
"""

from __future__ import annotations

from typing import NamedTuple

from tritonkit.compiler.analysis.memory_accesses import AccessKind, PointerAccess
from tritonkit.compiler.analysis.partitions import may_repeat
from tritonkit.compiler.analysis.replicated_loads import ReplicaAnalysis
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.gsan.kernel_info import AliasGroup, KernelInfo
from tritonkit.compiler.gsan.shadow.bit_field import pack_fields
from tritonkit.compiler.gsan.shadow.cells import EPOCH, KIND, MIXED
from tritonkit.compiler.gsan.stored_analyses import store_per_kernel
from tritonkit.compiler.gsan.widths import get_access_widths

VALUE, _LOADED, THREAD, SITE, BARRIER_EPOCH = pack_fields(11, 1, 10, 8, 26, total_bits=KIND.shift)
LOADED, SHARED = _LOADED.mask, MIXED
EPOCHS_MASK = EPOCH.mask | BARRIER_EPOCH.mask
OPERATION_MASK = KIND.mask | VALUE.mask
PRIORITY_MASK = SHARED | KIND.mask  # A merge keeps the old entry only if these bits of it are greater.
LOAD_BITS = KIND.encode(AccessKind.LOAD)
UNIQUE_VALUE = THREAD.value_count  # Plus the thread index. Hashes are smaller.

PROGRAM_STRIDE = int(BARRIER_EPOCH.value_count * 0.6180339887) | 1
"""The distance between the first barrier epochs of consecutive programs. The golden ratio spreads them evenly."""


class ThreadRaceSite(NamedTuple):
    """A site that updates thread cells."""

    site_index: int
    entry: int  # The bits that are the same for all threads.
    skipped_thread_bits: int  # Threads whose index has any of these bits set hold unused replicas.


def get_warp_mask(warp_size: int) -> int:
    """Return the bits of the thread field that identify the warp."""
    return THREAD.mask & ~THREAD.encode(warp_size - 1)


def get_pointer_accesses(kernel_info: KernelInfo, alias_group: AliasGroup) -> dict[int, PointerAccess]:
    sites = (kernel_info.sites[index] for index in alias_group.site_indices)
    return {site.index: site.access for site in sites if isinstance(site.access, PointerAccess)}


@store_per_kernel
def find_skipped_replicas(kernel_info: KernelInfo, alias_group: AliasGroup) -> tuple[dict[int, int], bool]:
    """Return each site's `skipped_thread_bits`, and whether skipping them leaves one thread for each element."""
    widths, accesses = get_access_widths(kernel_info), get_pointer_accesses(kernel_info, alias_group)
    replicas = ReplicaAnalysis(kernel_info.flow, widths.get_replica_bits)
    skipped_bits = {index: replicas.find_unused_replica_bits(access) for index, access in accesses.items()}
    return skipped_bits, all(
        skipped_bits[index] == widths.get_replica_bits(access) for index, access in accesses.items()
    )


@cache_per_kernel
def find_thread_race_sites(kernel_info: KernelInfo, alias_group: AliasGroup) -> tuple[ThreadRaceSite, ...]:
    """Return the sites of `alias_group` that need a thread cell.

    The result is empty if, for any arguments, only one thread of a program can access each granule.
    """
    accesses = get_pointer_accesses(kernel_info, alias_group)
    skipped_bits, has_single_owner = find_skipped_replicas(kernel_info, alias_group)
    if has_single_owner:
        pointers = {access.pointer for access in accesses.values()}
        if not any(pointer.type.shape for pointer in pointers):
            return ()
        if len(pointers) == 1 and not any(may_repeat(access.op) for access in accesses.values()):
            if get_access_widths(kernel_info).is_contiguous(*pointers):
                return ()
            if len(accesses) == 2 and len(alias_group.entries) == 1 and alias_group.entries[0][0] == max(accesses):
                del accesses[min(accesses)]  # In an in-place update, only the store can conflict.
    kinds = {index: kernel_info.sites[index].thread_action for index in accesses}
    if len(set(kinds.values())) <= 1 and AccessKind.STORE not in kinds.values():
        return ()
    return tuple(
        ThreadRaceSite(index, KIND.encode(kind) | SITE.encode(ordinal % SITE.value_count), skipped_bits[index])
        for ordinal, (index, kind) in enumerate(kinds.items())
    )
