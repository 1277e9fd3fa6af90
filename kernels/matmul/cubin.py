"""Narrows the WGMMA instructions of an sm_90 cubin, so that one compilation serves several tile widths.

The number of columns is an immediate field of the instruction. Its operands and control bits do not depend on that
field, and a narrower instruction uses a prefix of the same accumulator registers and shared memory.
"""

import struct

import numpy as np

_ELF_SECTION_TABLE = struct.Struct("<40xQ10xHH")  # The table's offset, entry size and entry count.
_ELF_SECTION = struct.Struct("<8xQ8xQQ")  # A section's flags, offset and size.
_EXECUTABLE_FLAG = 4
_OPCODE_MASK = 0xFFF
# HGMMA and QGMMA, with the left operand in shared memory or in registers.
_WGMMA_OPCODES = (0x9F0, 0xDF0, 0x9F3, 0xDF3)
_WIDTH_SHIFT, _WIDTH_MASK, _COLUMNS_PER_UNIT = 53, 0x1F, 8


def narrow_wgmma(cubin: bytes, column_count: int) -> bytes:
    """Return `cubin` with N of every WGMMA set to `column_count`, which must not exceed its current value."""
    patched = bytearray(cubin)
    table_offset, entry_size, entry_count = _ELF_SECTION_TABLE.unpack_from(cubin)
    for index in range(entry_count):
        flags, offset, size = _ELF_SECTION.unpack_from(cubin, table_offset + index * entry_size)
        if flags & _EXECUTABLE_FLAG:
            words = np.frombuffer(patched, "<u8", size // 8, offset)[::2]  # The low halves of 128-bit instructions.
            is_wgmma = np.isin(words & _OPCODE_MASK, _WGMMA_OPCODES)
            words[is_wgmma] &= ~np.uint64(_WIDTH_MASK << _WIDTH_SHIFT)
            words[is_wgmma] |= np.uint64(column_count // _COLUMNS_PER_UNIT - 1 << _WIDTH_SHIFT)
    return bytes(patched)
