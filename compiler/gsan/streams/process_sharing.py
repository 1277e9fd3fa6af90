"""Finds launches whose memory another process can access. Races between processes are not checked."""

import sys
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary, WeakSet

import torch

from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.launch_values import Storages

process_groups = getattr(getattr(torch.distributed, "distributed_c10d", None), "_pg_map", {})
"""Empty until the script creates a process group. It is much cheaper to test than `_has_peer_processes`."""


def _has_peer_processes() -> bool:
    return (world := torch.distributed.group.WORLD) is not None and world.size() > 1


def _is_symmetric_memory(storage: torch.UntypedStorage) -> bool:
    """Return whether the CUDA `storage` can be symmetric memory, or a mapping of a peer's.

    Such memory either comes from one of torch's symmetric pools, or from outside the caching allocator, and then it is
    not resizable.
    """
    pools = getattr(sys.modules.get("torch.distributed._symmetric_memory"), "_symm_mem_pools", {})
    segments = (segment for pool in pools.values() for segment in pool.snapshot())
    return not storage.resizable() or any(
        0 <= storage.data_ptr() - segment["address"] < segment["total_size"] for segment in segments
    )


class ProcessSharing:
    def __init__(self, *, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._ipc_storages: WeakSet[torch.UntypedStorage] = WeakSet()
        self.may_have_shared_storage = not on_gpu
        self._is_symmetric: WeakKeyDictionary[torch.UntypedStorage, bool] = WeakKeyDictionary()

    def mark_shared(self, storage: torch.UntypedStorage) -> None:
        self._ipc_storages.add(storage)
        self.may_have_shared_storage = True

    def _may_be_symmetric(self, storage: torch.UntypedStorage) -> bool:
        if storage not in self._is_symmetric:
            self._is_symmetric[storage] = _is_symmetric_memory(storage)
        return self._is_symmetric[storage]

    def may_share(self, storages: Sequence[torch.UntypedStorage]) -> bool:
        """Return whether another process may access any of the CUDA `storages`."""
        if self._ipc_storages and not self._ipc_storages.isdisjoint(storages):
            return True
        return self._on_gpu and _has_peer_processes() and any(map(self._may_be_symmetric, storages))

    def iter_unchecked_reasons(self, launch_info: LaunchInfo, storages: Storages) -> Iterator[str]:
        kernel_info, names = launch_info.kernel_info, launch_info.parameter_names
        for index in kernel_info.writing_sites if self.may_have_shared_storage else ():
            storage = storages[index]
            if storage in self._ipc_storages or (storage.device.type == "cpu" and storage.is_shared()):
                yield f"races between processes: the kernel writes {names[index]}, which another process can access"
        if not (self._on_gpu and _has_peer_processes()):
            return
        if kernel_info.has_unknown_provenance:
            yield "races between processes: the kernel uses raw addresses, which can be those of a peer's memory"
        for index in storages.keys() & kernel_info.accessed_arguments:
            if self._may_be_symmetric(storages[index]):
                yield f"races between processes: {names[index]} can be symmetric memory"
