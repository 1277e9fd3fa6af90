"""The buffer through which probes report violations to the host without stopping the kernel.

A hash table in device memory has a key and a count for each distinct violation. The thread that claims a slot
writes the record to the same slot of a table in pinned host memory, where it survives the loss of the CUDA context.
The host polls a dirty flag there, so a clean launch costs no copy and no synchronization.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from tritonkit.compiler.gsan import snapshots
from tritonkit.compiler.gsan.gpu.device import Device
from tritonkit.compiler.gsan.violations import Violation, ViolationKind

SLOT_BITS, KIND_BITS = 14, 4
MAX_PENDING_LAUNCHES = 2048  # The launches that one buffer tells apart.

REPLAY_OFFSET = 16 << SLOT_BITS  # In device memory, after the hash table: the number of the graph replay, or 0.

# Byte offsets in host memory. The dirty flag is at 0. Each of the two flag arrays has one byte per pending launch.
BUFFER_FULL_OFFSET = 64
SHADOW_FULL_OFFSET = BUFFER_FULL_OFFSET + MAX_PENDING_LAUNCHES
RECORDS_OFFSET = SHADOW_FULL_OFFSET + MAX_PENDING_LAUNCHES
RECORD_WORDS = 8  # Violation kind and site, replay and launch, program, address, and four shadow entries.


class ReportBuffer:
    def __init__(self, device: Device) -> None:
        self._device = device
        # Rows of key and count. Three extra rows hold the replay number, `progress` and `scratch`.
        self._counts = device.allocate_words(2 * ((1 << SLOT_BITS) + 3), is_zeroed=True).view(-1, 2)
        self._pinned = device.allocate_host_bytes(RECORDS_OFFSET + (8 * RECORD_WORDS << SLOT_BITS))
        self._snapshots = device.allocate_words(snapshots.TABLE_WORDS, is_zeroed=True)
        device.synchronize_stream()
        self._host = self._pinned.numpy()
        self._host_view = self._host.data  # A memoryview is faster to index than an array.
        self.parameter_values = {
            ("snapshots", 0): self._snapshots.data_ptr(),
            ("counts", 0): self._counts.data_ptr(),
            ("scratch", 0): self._counts[-1].data_ptr(),
            ("progress", 0): self._counts[-2].data_ptr(),
            ("records", 0): self._pinned.data_ptr(),
            ("epoch", 0): 0,
        }

    @property
    def has_records(self) -> bool:
        return bool(self._host_view[0])

    def set_replay_number(self, number: int, stream: int) -> None:
        self._device.fill_words(self.parameter_values["counts", 0] + REPLAY_OFFSET, 1, number & 0xFFFFFFFF, stream)

    def list_flagged_launches(self, flags_offset: int) -> list[int]:
        """Return the indices of the launches whose flag is set in the array at `flags_offset`."""
        flags = self._host[flags_offset : flags_offset + MAX_PENDING_LAUNCHES]
        return [int(launch_index) for launch_index in np.flatnonzero(flags)]

    def read_violations(self) -> Iterator[tuple[int, int, Violation]]:
        """Yield each violation after the index and the replay number of the first launch that reported it.

        The device must be idle.
        """
        counts = np.ones(1 << SLOT_BITS, np.int64)
        with contextlib.suppress(RuntimeError):  # Without a context, only the counts are lost.
            counts = self._counts[:, 1].cpu().numpy()
        records = self._host[RECORDS_OFFSET:].view(np.uint64).reshape(-1, RECORD_WORDS)
        for slot in sorted(np.flatnonzero(records[:, 0]), key=lambda slot: (records[slot, 1], records[slot, 0])):
            kind_and_site, launch_word, program, address, *entries = records[slot].tolist()
            site_index, kind = divmod(kind_and_site, 1 << KIND_BITS)
            violation = Violation(ViolationKind(kind), site_index, program, address, tuple(entries), int(counts[slot]))
            yield launch_word & 0xFFFFFFFF, launch_word >> 32, violation

    def clear(self) -> None:
        self._host.fill(0)
        with contextlib.suppress(RuntimeError):
            self._counts.zero_()
            self._device.synchronize_stream()
