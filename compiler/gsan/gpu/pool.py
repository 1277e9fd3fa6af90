"""Shadow memory that the launches on one stream reuse, each with a new epoch."""

import torch

from tritonkit.compiler.gsan.gpu.device import Device
from tritonkit.compiler.gsan.shadow.cells import CELL_BYTES, EPOCH

_MAX_RETAINED_WORDS = (1 << 30) // CELL_BYTES  # A larger pool is returned to torch's allocator after its launch.
_MAX_EPOCH, _EPOCH_UNIT = EPOCH.max_value, EPOCH.encode(1)


class ShadowPool:
    def __init__(self, device: Device, stream: int) -> None:
        self.device, self.stream = device, stream
        self._words: torch.Tensor | None = None
        self._capacity = self._cleared_word_count = self._epoch = self._address = 0

    def _allocate_uninitialized(self, word_count: int) -> torch.Tensor:
        with self.device.use_stream(self.stream):
            return self.device.allocate_words(word_count, is_zeroed=False)

    def allocate_words(self, word_count: int, *, zeroed: bool) -> torch.Tensor:
        words = self._allocate_uninitialized(word_count)
        if zeroed:
            self.device.fill_words(words.data_ptr(), word_count, 0, self.stream)
        return words

    def begin_epoch(self, word_count: int) -> tuple[int, int]:
        """Return the address of `word_count` words that hold only older epochs, and the new epoch's entry bits."""
        if word_count > self._capacity:
            capacity = max(word_count, min(2 * self._capacity, _MAX_RETAINED_WORDS))
            self._words, self._capacity = None, 0
            self._words = self._allocate_uninitialized(capacity)
            self._capacity, self._address = capacity, self._words.data_ptr()
            self.restart_epochs()
        elif self._epoch == _MAX_EPOCH:
            self.restart_epochs()
        if (excess := word_count - self._cleared_word_count) > 0:
            self.device.fill_words(self._address + self._cleared_word_count * CELL_BYTES, excess, 0, self.stream)
            self._cleared_word_count = word_count
        self._epoch += 1
        return self._address, self._epoch * _EPOCH_UNIT

    def restart_epochs(self) -> None:
        """Make the next launches clear the words that they use."""
        self._cleared_word_count = self._epoch = 0

    def release_if_oversized(self) -> None:
        if self._capacity > _MAX_RETAINED_WORDS:
            self._words, self._capacity = None, 0
