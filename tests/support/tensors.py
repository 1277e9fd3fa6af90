"""Tensors with the alignment that torch gives on CUDA. Host allocations are aligned only to 64 bytes."""

import torch


def create_aligned(device, *shape, dtype=torch.int32, offset=0):
    """Return zeros that start `offset` elements after a multiple of 512 bytes."""
    count = torch.Size(shape).numel()
    block = torch.zeros(count + offset + 512, dtype=dtype, device=device)
    return block[-block.data_ptr() % 512 // dtype.itemsize + offset :][:count].view(shape)
