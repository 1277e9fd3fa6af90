"""Bit fields, and the invariants that the shadow layouts built from them must keep."""

import numpy as np
import pytest

from tritonkit.compiler.analysis.memory_accesses import AccessKind
from tritonkit.compiler.gsan.shadow import cells, threads
from tritonkit.compiler.gsan.shadow.bit_field import BitField, pack_fields
from tritonkit.compiler.gsan.value_tags import SHORT_HASH_BITS

ALL_ONES = 2**64 - 1


def test_packed_fields_are_adjacent():
    assert pack_fields(3, 60, 1) == [BitField(0, 3), BitField(3, 60), BitField(63, 1)]


@pytest.mark.parametrize("widths", [(32, 31), (32, 33)])
def test_widths_must_fill_the_word(widths):
    with pytest.raises(ValueError, match="not 64"):
        pack_fields(*widths)


@pytest.mark.parametrize("field", pack_fields(3, 56, 5))
@pytest.mark.parametrize("convert", [int, lambda value: np.array([value], np.uint64)], ids=["int", "array"])
def test_replace_changes_only_its_field(field, convert):
    word = field.replace(convert(ALL_ONES), convert(5))
    assert field.decode(word) == 5
    assert word | field.mask == ALL_ONES
    assert field.encode(convert(field.max_value)) == field.mask


def test_entry_of_a_later_epoch_is_larger_than_any_earlier_entry():
    assert cells.EPOCH.encode(2) > cells.EPOCH.replace(ALL_ONES, 1)


def test_mixed_entry_holds_the_largest_site_and_program_indices():
    site, program = cells.MAX_SITES - 1, cells.MAX_PROGRAMS - 1
    entry = cells.encode_entry(site - 1, AccessKind.STORE, site) | cells.PROGRAM.encode(program)
    assert cells.decode_entry(entry) == [(program, site - 1, None), (program, site, None)]


def test_unique_values_differ_from_all_biased_hashes():
    assert 2**SHORT_HASH_BITS < threads.UNIQUE_VALUE
    assert threads.THREAD.max_value < threads.UNIQUE_VALUE <= threads.VALUE.max_value
