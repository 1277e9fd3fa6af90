"""Determines which blocks of a cluster issue an op, and which blocks' shared memory and mbarriers the op accesses.

A group of blocks is represented by a mask: the bits of the block rank in which its members differ. In a cluster of
four, mask 0b01 gives the groups {0, 1} and {2, 3}. The leader of a group is the member with the lowest rank.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from tritonkit.compiler.compat.versions import has_cluster_shared_mbarriers
from tritonkit.compiler.ir.nodes import Module, Op, Value, parse_integers
from tritonkit.compiler.ir.ops import MbarrierOp
from tritonkit.compiler.ir.types import Kind, Type

_PAIR_MASK = 1


class Route(NamedTuple):
    """The rank of a block that issues an op, and the rank of a block whose memory or mbarrier it accesses."""

    issuer: int
    target: int


def get_arrival_count(op: Op) -> int:
    """Return the amount by which one block's arrival `op` decrements an mbarrier's pending count."""
    if op.name == "ttng.async_copy_mbarrier_arrive":
        # Without `noIncrement`, each thread increments the pending count before it arrives, for a net change of 0.
        return 32 * op.module.get_warp_count(op) * op.get_flag("noIncrement")
    return op.get_integer("count", default=1)


class Cluster:
    """The blocks (CTAs) that run one program of `module`."""

    def __init__(self, module: Module) -> None:
        self.module, self.size = module, module.top.get_integer("ttg.num-ctas", default=1)

    def get_block_bases(self, type: Type) -> list[tuple[int, ...]]:
        """Return, for each bit of the block rank, its basis vector in the grid of per-block parts of a buffer."""
        encoding = self.module.resolve_alias(type.encoding)
        if layout_match := re.search(r"CGALayout = \[(.*?\])\]", encoding):
            return [tuple(parse_integers(basis)) for basis in re.findall(r"\[.*?\]", layout_match[1])]
        fields = {name: parse_integers(text) for name, text in re.findall(r"(CTA\w+) = (\[.*?\]|\d+)", encoding)}
        splits = fields.get("CTASplitNum") or [*fields.get("CTASplitM", []), *fields.get("CTASplitN", [])]
        counts = fields.get("CTAsPerCGA", splits)
        return [
            tuple(1 << bit if axis == dim and 1 << bit < splits[dim] else 0 for axis in range(len(splits)))
            for dim in fields.get("CTAOrder", range(len(splits)))
            for bit in range(counts[dim].bit_length() - 1)
        ]

    def is_split_along(self, type: Type, dim: int) -> bool:
        return any(basis[dim] for basis in self.get_block_bases(type))

    def allows_extra_barrier(self) -> bool:
        """Return whether a cluster barrier can go anywhere: all warps run the same code, and no arrival is pending."""
        return not (
            self.module.has_partitions or any(op.name == "ttng.cluster_arrive" for op in self.module.top.walk())
        )

    def get_replica_mask(self, type: Type) -> int:
        """Return the mask of the blocks that hold the same part of a buffer of `type`."""
        return self.size - 1 - sum(1 << bit for bit, basis in enumerate(self.get_block_bases(type)) if any(basis))

    def get_bytes_per_block(self, type: Type) -> int:
        return type.element_count * type.itemsize // self.size << self.get_replica_mask(type).bit_count()

    def get_barrier_sharing_mask(self, barrier: Value) -> int:
        """Return the mask of the blocks that share `barrier`, which is stored in their leader."""
        return self.get_replica_mask(barrier.type) if has_cluster_shared_mbarriers() else 0

    def get_expected_arrival_count(self, init_op: Op) -> int:
        return init_op.get_integer("count") << self.get_barrier_sharing_mask(MbarrierOp(init_op).barrier).bit_count()

    def _build_multicast_routes(self, mask: int, is_leader_only: bool) -> list[Route]:
        """Return the routes to every block of each group of `mask`, from its leader or from all of its members."""
        ranks = range(self.size)
        return [
            Route(issuer, target)
            for issuer in ranks
            for target in ranks
            if not (issuer ^ target) & ~mask and not (is_leader_only and issuer & mask)
        ]

    def get_local_routes(self) -> list[Route]:
        """Return a route from each block to itself."""
        return self._build_multicast_routes(0, is_leader_only=True)

    def get_barrier_owner_routes(self, barrier: Value) -> list[Route]:
        """Return the local routes of the blocks that initialize, invalidate and wait on `barrier`."""
        return [route for route in self.get_local_routes() if not route.issuer & self.get_barrier_sharing_mask(barrier)]

    def get_load_routes(self, load: Op, tile: Value) -> list[Route]:
        """Return the routes of the TMA `load` into `tile`. With multicast, a leader fills every replica."""
        return self._build_multicast_routes(
            self.get_replica_mask(tile.type) * load.get_flag("multicast"), is_leader_only=True
        )

    def _get_pair_mask(self, op: Op) -> int:
        return _PAIR_MASK * (op.get_flag("two_ctas") or self.module.top.get_flag("ttng.two-ctas"))

    def get_tensor_core_routes(self, op: Op) -> list[Route]:
        """Return the routes of a tensor-core `op`. In two-CTA mode, a pair's leader accesses both blocks' memory."""
        return self._build_multicast_routes(self._get_pair_mask(op), is_leader_only=True)

    def get_arrival_routes(self, op: Op, barrier: Value) -> list[Route]:
        """Return a route from each block that arrives through `op` to each block in which it updates `barrier`."""
        if op.name.startswith(("ttng.tc_gen5", "ttng.tmem_copy")):
            routes = self._get_commit_routes(op)
        elif op.get_attribute("fromCTA"):
            routes = self._build_multicast_routes(self.size - 1 & ~op.get_integer("fromCTA"), is_leader_only=True)
        else:
            routes = self._build_multicast_routes(op.get_integer("multicastCTA"), is_leader_only=False)
        return [Route(issuer, target & ~self.get_barrier_sharing_mask(barrier)) for issuer, target in routes]

    def _get_commit_routes(self, op: Op) -> list[Route]:
        """Return routes to every block that holds a replica of an operand, so that it may overwrite the operand."""
        shared_operands = [
            value for value in op.operands if value.type.kind is Kind.MEMDESC and "tensor_memory" not in value.type.text
        ]
        data_operands = [value for value in shared_operands if value.type.element.text != "i64"]
        multicast_operands = data_operands if op.get_flag("multicast") or op.name == "ttng.tc_gen5_commit" else []
        masks = [
            self._get_pair_mask(op) | mask
            for mask in (0, *(self.get_replica_mask(value.type) for value in multicast_operands))
        ]
        routes = {route for mask in masks for route in self._build_multicast_routes(mask, is_leader_only=False)}
        return sorted(route for route in routes if not route.issuer & self._get_pair_mask(op))
