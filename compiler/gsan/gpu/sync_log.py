"""The host side of the sync log, which probes/sync_log.py fills for a kernel whose programs synchronize."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from tritonkit.compiler.findings.records import Finding, UncheckedItem
from tritonkit.compiler.gsan.diagnostics import Diagnoser
from tritonkit.compiler.gsan.gpu import race_prefilter
from tritonkit.compiler.gsan.gpu.pool import ShadowPool
from tritonkit.compiler.gsan.gpu.probes.sync_log import (
    HEADER_WORDS,
    IS_FULL,
    IS_INCONCLUSIVE,
    IS_REVISITED,
    RECORD_COUNT,
    SLOT_WORDS,
)
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.happens_before.release_acquire import RECORD_WORDS


@dataclass
class _DevicePointer:
    """The part of a tensor's interface that a Triton launch uses. It is cheaper to create than a slice."""

    address: int
    dtype: torch.dtype = torch.int64

    def data_ptr(self) -> int:
        return self.address


class SyncLog:
    """The device memory of one launch: its log, the prefilter's hash table, and its shadow.

    The shadow cells hold hash sums, which have no epoch, so each launch needs a zeroed shadow of its own.
    """

    def __init__(self, pool: ShadowPool, slot_count: int, shadow_word_count: int) -> None:
        table_word_count = HEADER_WORDS + SLOT_WORDS * slot_count
        self._pool, self._slot_count = pool, slot_count
        self._zeroed_words = pool.allocate_words(
            table_word_count + race_prefilter.BUCKET_COUNT + shadow_word_count, zeroed=True
        )
        self._records = pool.allocate_words((RECORD_WORDS + 1) * slot_count, zeroed=False)  # And then `next_rows`.
        self.word_count = len(self._zeroed_words) + len(self._records)
        self._host_header: torch.Tensor | None = None
        self._has_completed: Callable[[], bool] = lambda: False
        self._header_address = self._zeroed_words.data_ptr()
        self._heads_address = self._header_address + 8 * table_word_count
        self.shadow_address = self._heads_address + 8 * race_prefilter.BUCKET_COUNT
        self.parameter_values = {
            ("sync_table", 0): self._header_address + 8 * HEADER_WORDS,
            ("last_slot", 0): slot_count - 1,
            ("sync_records", 0): self._records.data_ptr(),
        }

    def launch_prefilter(self) -> None:
        """Enqueue the kernels of race_prefilter.py after the checked launch, on its stream."""
        next_rows = _DevicePointer(self._records.data_ptr() + 8 * RECORD_WORDS * self._slot_count)
        counter = _DevicePointer(self._header_address + 8 * RECORD_COUNT)
        inconclusive_flag = _DevicePointer(self._header_address + 8 * IS_INCONCLUSIVE)
        arguments = self._records, _DevicePointer(self._heads_address), next_rows, counter
        with self._pool.device.run_unchecked(self._pool.stream):
            race_prefilter.index_records[(race_prefilter.PROGRAM_COUNT,)](*arguments)
            race_prefilter.check_ordering[(race_prefilter.PROGRAM_COUNT,)](*arguments, inconclusive_flag)

    def request_header(self) -> None:
        """Enqueue a copy of the header to the host after the prefilter, for `is_known_race_free`."""
        device, stream = self._pool.device, self._pool.stream
        self._host_header = device.allocate_host_bytes(8 * HEADER_WORDS).view(torch.int64)
        with device.use_stream(stream):
            self._host_header.copy_(self._zeroed_words[:HEADER_WORDS], non_blocking=True)
        self._has_completed = device.record_event(stream)

    def is_known_race_free(self) -> bool:
        """Return, without waiting, whether the launch has ended and `check_races` would return nothing."""
        if self._host_header is None or not self._has_completed():
            return False
        header = self._host_header.tolist()
        return not (header[IS_INCONCLUSIVE] or (header[IS_FULL] and header[IS_REVISITED]))

    def check_races(self, launch_info: LaunchInfo) -> Iterable[Finding | UncheckedItem]:
        """Return the diagnostics of the completed launch. The records are copied to the host only if necessary."""
        header = self._zeroed_words[:HEADER_WORDS].tolist()
        if header[IS_FULL] and header[IS_REVISITED]:
            reason = "races: its programs synchronize more than can be recorded: check a smaller problem"
            return [launch_info.build_unchecked_item(reason)]
        if not header[IS_INCONCLUSIVE] and not launch_info.kernel_info.maybe_unreleased_stores:
            return ()
        records = self._records[: header[RECORD_COUNT] * RECORD_WORDS].cpu().numpy()
        return Diagnoser(launch_info).diagnose_sync_log(records.reshape(-1, RECORD_WORDS))
