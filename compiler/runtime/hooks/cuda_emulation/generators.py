"""Emulated CUDA random number generators."""

from __future__ import annotations

import struct
from typing import Any

import torch

from tritonkit.compiler.runtime.hooks.cuda_emulation.tensors import CUDA_DEVICE
from tritonkit.compiler.runtime.reentrancy import reentrancy_guard

_STATE = struct.Struct("<QQ")  # The seed and the offset. Libraries read and advance them for their own Philox kernels.
STATE_BYTES = _STATE.size
_OFFSET_STEP = 4


class EmulatedGenerator(torch._C.Generator):
    """A CPU generator with a CUDA generator's interface. Each seed and offset selects a sequence of the CPU's."""

    device = CUDA_DEVICE

    def __new__(cls, device: Any = None) -> EmulatedGenerator:
        return super().__new__(cls)

    def __init__(self, device: Any = None) -> None:
        self.manual_seed(super().initial_seed())

    def manual_seed(self, seed: int) -> EmulatedGenerator:
        super().manual_seed(seed)
        self._seed = super().initial_seed()
        return self.set_offset(0)

    def seed(self) -> int:
        return self.manual_seed(super().seed()).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def set_offset(self, offset: int) -> EmulatedGenerator:
        super().manual_seed(hash((self._seed, offset)) if offset else self._seed)
        self._offset, self._state_at_offset = offset, super().get_state()
        return self

    def get_offset(self) -> int:
        """Return the offset, after advancing it if numbers were drawn since it was set."""
        with torch._C.DisableTorchFunction(), reentrancy_guard:  # Inductor calls this under a fake mode.
            if not torch.equal(super().get_state(), self._state_at_offset):
                self.set_offset(self._offset + _OFFSET_STEP)
        return self._offset

    def get_state(self) -> torch.Tensor:
        with reentrancy_guard:
            return torch.frombuffer(bytearray(_STATE.pack(self._seed, self.get_offset())), dtype=torch.uint8)

    def set_state(self, new_state: torch.Tensor) -> EmulatedGenerator:
        if new_state.dtype != torch.uint8 or new_state.shape != (_STATE.size,):
            raise RuntimeError(f"new_state must be a uint8 tensor of {_STATE.size} elements, got {new_state.shape}")
        with reentrancy_guard:
            self._seed, offset = _STATE.unpack(bytes(new_state.tolist()))
        return self.set_offset(offset)

    def clone_state(self) -> EmulatedGenerator:
        return EmulatedGenerator().set_state(self.get_state())

    def graphsafe_get_state(self) -> EmulatedGenerator:
        return self.clone_state()

    def graphsafe_set_state(self, state: Any) -> EmulatedGenerator:
        return self.set_state(state.get_state())
