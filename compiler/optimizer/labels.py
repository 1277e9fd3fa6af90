"""Labels that identify an op of the TTIR in every module and machine listing that is derived from it.

A label is an extra innermost frame in the op's source location, whose line number is the op's 1-based index in walk
order. Its file is in Triton's directory, so `Kernel.get_source_line` skips it.
"""

import os
from typing import Any

import triton

from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.ir.locations import SourceLine, get_source_lines
from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.syntax import quote
from tritonkit.compiler.isa.costs import Costs
from tritonkit.compiler.isa.machine_code import compute_costs

LABEL_FILE_PATTERN = "<(?:op|edge)>"  # It matches the end of either path below.
_LABEL_FILE, EDGE_FILE = (os.path.join(os.path.dirname(triton.__file__), name) for name in ("<op>", "<edge>"))


def _push_frame(op: Op, file: str, line: int) -> None:
    op.location = f"callsite({quote(file)}:{line}:0 at {op.location})"


def add_labels(module: Module) -> None:
    for label, op in enumerate(module.top.walk(), 1):
        if op.parent and not op.has_trait(Trait.FUNCTION):
            _push_frame(op, _LABEL_FILE, label)


def _find_label_frame(module: Module, op: Op) -> SourceLine | None:
    return next((line for line in get_source_lines(module, op.location) if line.file in (_LABEL_FILE, EDGE_FILE)), None)


def get_label(module: Module, op: Op) -> int | None:
    frame = _find_label_frame(module, op)
    return frame.line if frame else None


def mark_as_edge(module: Module, op: Op) -> None:
    """Record in the label of `op` that it runs only for edge tiles."""
    if label := get_label(module, op):
        _push_frame(op, EDGE_FILE, label)


class _LabelLocator(Kernel):
    def get_source_line(self, op: Op, module: Module | None = None) -> SourceLine | None:
        return _find_label_frame(Module({}, Op("builtin.module")), op)


def compute_labeled_costs(kernel: Kernel, compiled: Any) -> Costs:
    """Return the costs of `compiled`, a variant of `kernel`, with each instruction's label in place of its line."""
    locator = _LabelLocator(kernel.compiled)
    locator.module = kernel.module
    return compute_costs(locator, compiled)
