"""Linear layouts, which map tensor elements to the threads that hold them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Basis = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """A linear layout. Each set bit of the register, lane, warp and block index XORs one basis into the coordinates.

    With `registers=((1,),)` and `lanes=((2,), (4,))`, register 1 of lane 2 holds element 1 ^ 4 = 5.
    """

    registers: tuple[Basis, ...]
    lanes: tuple[Basis, ...]
    warps: tuple[Basis, ...]
    blocks: tuple[Basis, ...] = ()

    @property
    def elements_per_thread(self) -> int:
        """The number of distinct elements per thread. A zero basis only replicates elements."""
        return 1 << sum(any(basis) for basis in self.registers)

    @property
    def replica_bits(self) -> int:
        """A mask of the thread index bits that do not affect which elements a thread holds."""
        return sum(1 << bit for bit, basis in enumerate(self.lanes + self.warps) if not any(basis))

    def compute_owners(self, shape: tuple[int, ...]) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        """Return the lowest thread index and the lowest block index that hold each element."""
        elements, owner_ids = np.zeros((1, len(shape)), int), np.zeros(1, int)
        weighted_bases = [(basis, 0) for basis in self.registers]
        weighted_bases += [(basis, 1 << bit) for bit, basis in enumerate(self.lanes + self.warps)]
        weighted_bases += [(basis, 1 << 16 + bit) for bit, basis in enumerate(self.blocks)]
        for basis, weight in (pair for pair in weighted_bases if any(pair[0])):
            elements, owner_ids = (
                np.concatenate([elements, elements ^ basis]),
                np.concatenate([owner_ids, owner_ids + weight]),
            )
        owners = np.zeros(shape, np.uint64)
        owners[tuple(elements[::-1].T)] = owner_ids[::-1] if shape else 0
        return np.asarray(owners & 0xFFFF), np.asarray(owners >> 16)

    def list_elements(self, shape: tuple[int, ...]) -> NDArray[np.int64]:
        """Return the flat index of the element at each block, thread and distinct register, in that axis order."""
        registers, threads = [basis for basis in self.registers if any(basis)], self.lanes + self.warps
        indices = np.zeros(1, np.int64)
        for basis in (*registers, *threads, *self.blocks):  # Sizes are powers of two, so XOR works on flat indices.
            indices = np.concatenate([indices, indices ^ np.ravel_multi_index(basis, shape)])
        return indices.reshape(-1, 1 << len(threads), 1 << len(registers))

    def get_contiguous_registers(self) -> tuple[int, int]:
        """Return the dimension along which a thread's first registers are contiguous, and their count."""
        if not self.registers or sum(self.registers[0]) != 1:
            return 0, 1
        dim, length = self.registers[0].index(1), 1
        for basis in self.registers:
            if basis[dim] != length or sum(basis) != length:
                break
            length *= 2
        other_bases = self.registers[length.bit_length() - 1 :] + self.lanes + self.warps
        while any(basis[dim] % length for basis in other_bases):  # Such a basis would permute the registers.
            length //= 2
        return dim, length


SCALAR = Layout((), ((0,),) * 5, ((0,),) * 5)
"""The layout of a scalar: every thread holds the only element."""
