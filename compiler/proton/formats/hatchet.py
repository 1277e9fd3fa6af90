"""Renders totals as a Hatchet tree, which `proton-viewer` reads."""

import json
from collections.abc import Sequence
from typing import Any

from tritonkit.compiler.proton.results import KernelProfile


def _build_node(name: str, metrics: dict[str, float], children: list[dict[str, Any]]) -> dict[str, Any]:
    return {"frame": {"name": name, "type": "function"}, "metrics": metrics, "children": children}


def _build_scope_nodes(kernel: KernelProfile, parent: int | None) -> list[dict[str, Any]]:
    """Return the nodes of the children of `parent`. They hold exclusive cycles, since Hatchet sums up the tree."""
    nodes = []
    for index, scope in enumerate(kernel.scopes):
        if scope.parent == parent and scope.calls:
            exclusive_cycles = scope.cycles - sum(child.cycles for child in kernel.scopes if child.parent == index)
            nodes.append(
                _build_node(
                    scope.name, {"cycles": exclusive_cycles, "calls": scope.calls}, _build_scope_nodes(kernel, index)
                )
            )
    return nodes


def render_tree(kernels: Sequence[KernelProfile]) -> str:
    nodes = [
        _build_node(
            f"{kernel.name} ({kernel.configuration})",
            {"time (ns)": kernel.nanoseconds, "count": kernel.launches},
            _build_scope_nodes(kernel, None),
        )
        for kernel in kernels
    ]
    return json.dumps([_build_node("ROOT", {"time (ns)": 0, "count": 0, "cycles": 0}, nodes), {}], indent=1)
