"""Compares a view's lattice with the enumerated offsets of its elements."""

import itertools
import random

import numpy as np

from tritonkit.compiler.compat.lattices import get_lattice

ITEMSIZE = 2


def draw_view(generator):
    rank = generator.randint(1, 3)
    return tuple(generator.randint(1, 4) for _ in range(rank)), tuple(generator.randint(0, 14) for _ in range(rank))


def list_offsets(shape, strides):
    return {ITEMSIZE * int(np.dot(index, strides)) for index in itertools.product(*map(range, shape))}


def test_exact_lattice_contains_only_the_view_elements():
    generator, level_counts = random.Random(0), set()
    for shape, strides in (draw_view(generator) for _ in range(2000)):
        lattice, expected = get_lattice(shape, strides, ITEMSIZE), list_offsets(shape, strides)
        actual = {
            offset for offset in range(0, max(expected) + 1, ITEMSIZE) if lattice.is_outside_gaps(offset, ITEMSIZE)
        }
        assert actual == expected if lattice.is_exact else actual >= expected
        level_counts.add(len(lattice.levels) if lattice.is_exact else None)
    assert level_counts == {None, 0, 1, 2, 3}


def test_containment_is_sound_and_holds_for_the_view_itself():
    generator, contained_count = random.Random(1), 0
    for _ in range(5000):
        outer, inner, offset = draw_view(generator), draw_view(generator), ITEMSIZE * generator.randint(-1, 6)
        if (lattice := get_lattice(*outer, ITEMSIZE)).is_exact:
            assert lattice.contains_view(0, *outer, ITEMSIZE)
            if lattice.contains_view(offset, *inner, ITEMSIZE):
                contained_count += 1
                assert {offset + element_offset for element_offset in list_offsets(*inner)} <= list_offsets(*outer)
    assert contained_count > 50
