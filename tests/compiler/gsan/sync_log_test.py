"""The CPU's sync log has the same records however many accesses it converts at a time."""

import numpy as np
import pytest

from tritonkit.compiler.gsan.cpu import sync_log
from tritonkit.compiler.happens_before.release_acquire import ADDRESS, PROGRAM_SHIFT, RecordKind


def record_random_accesses(seed):
    """Return the distinct records without their addresses, and the final sums."""
    random, log, words = np.random.default_rng(seed), sync_log.SyncLog(), np.zeros(8, np.uint64)
    for program in range(40):
        indices, kind = random.integers(0, len(words), 5), int(random.integers(RecordKind.LOAD, RecordKind.STORE + 1))
        values = random.integers(0, 3, 5, np.uint64) * (kind == RecordKind.STORE)
        accessors = sync_log.Accessors(indices * 4, np.zeros(5, np.uint64), program << PROGRAM_SHIFT | kind, 0)
        log.add_access("words", words, indices, accessors, values)
    return {tuple(record) for record in log.get_records()[:, :ADDRESS].tolist()}, words.tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("queue_length", [1, 32])
def test_records_do_not_depend_on_the_queue_length(seed, queue_length, monkeypatch):
    expected = record_random_accesses(seed)
    monkeypatch.setattr(sync_log, "_MAX_QUEUED_ELEMENTS", queue_length)
    assert record_random_accesses(seed) == expected and len(expected[0]) >= 40
