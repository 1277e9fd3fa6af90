"""The order in which a TMA load in im2col mode visits the pixels of an image batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class PixelBox(NamedTuple):
    """The positions of a filter's first tap. Each field has one element for each spatial dimension, outermost first."""

    lower_corner: Sequence[int]  # Relative to the image's first pixel.
    upper_corner: Sequence[int]  # Relative to its last pixel, and inclusive.
    strides: Sequence[int]

    @staticmethod
    def from_descriptor(descriptor: Any) -> PixelBox:
        strides = getattr(descriptor, "element_strides", None) or [1] * len(descriptor.shape)
        return PixelBox(descriptor.pixel_box_lower_corner, descriptor.pixel_box_upper_corner, strides[1:-1])

    def iterate_pixels(self, shape: Sequence[int], start: Sequence[Any], offsets: Sequence[Any]) -> Iterator[list[int]]:
        """Yield the image index and spatial coordinates of each pixel from `start` on, shifted by the tap `offsets`."""
        image_index, *position = map(int, start)
        while True:
            yield [
                image_index,
                *(coordinate + int(offset) for coordinate, offset in zip(position, offsets, strict=True)),
            ]
            for dim in reversed(range(len(position))):
                position[dim] += self.strides[dim]
                if position[dim] < shape[dim + 1] + self.upper_corner[dim]:
                    break
                position[dim] = self.lower_corner[dim]
            else:
                image_index += 1
