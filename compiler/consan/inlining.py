"""Inlines the `noinline` functions that have events, so that an event has one partition and a buffer one offset."""

from tritonkit.compiler.compat.buffer_allocation import OFFSET_ATTRIBUTE
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.consan.event_lowering import causes_event
from tritonkit.compiler.ir.builder import replace_uses
from tritonkit.compiler.ir.nodes import Block, Module, Op, Value
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.printer import clone_module


def _has_events(module: Module, function: Op) -> bool:
    return any(
        _has_events(module, module.get_callee(op)) if op.has_trait(Trait.CALL) else causes_event(op)
        for op in function.walk()
    )


def _find_inlinable_calls(module: Module) -> list[Op]:
    """Return the kernel's calls of functions that have events and no early return."""
    callees = {op: module.get_callee(op) for op in module.kernel.walk() if op.has_trait(Trait.CALL)}
    return [call for call, callee in callees.items() if len(callee.regions[0]) == 1 and _has_events(module, callee)]


def _clone_op(op: Op, parent: Block, clones: dict[Value, Value], frame_offset: int) -> Op:
    """Copy `op`, and add the values that it defines to `clones`. A callee's offsets start at its call's offset."""
    operands = [clones[operand] for operand in op.operands]
    clone = Op(op.name, operands, [], dict(op.properties), dict(op.attributes), location=op.location, parent=parent)
    if OFFSET_ATTRIBUTE in op.attributes:
        clone.attributes[OFFSET_ATTRIBUTE] = f"{frame_offset + op.get_integer(OFFSET_ATTRIBUTE)} : i32"
    for region in op.regions:
        clone.regions.append([Block(clone) for _ in region])
        for block, block_clone in zip(region, clone.regions[-1], strict=True):
            clones |= {arg: block_clone.add_arg(arg.type, arg.location) for arg in block.args}
            block_clone.ops = [_clone_op(nested_op, block_clone, clones, frame_offset) for nested_op in block.ops]
    clones |= {result: clone.add_result(result.type) for result in op.results}
    return clone


def inline_calls(module: Module) -> Module:
    """Inline the calls of `_find_inlinable_calls` in place, transitively, and return `module`."""
    inlined_functions = set()
    while calls := _find_inlinable_calls(module):
        for call in calls:
            inlined_functions.add(callee := module.get_callee(call))
            body, parent = callee.get_body(), call.parent
            assert parent
            clones, index = dict(zip(body.args, call.operands, strict=True)), parent.ops.index(call)
            *ops, return_op = [_clone_op(op, parent, clones, call.get_integer(OFFSET_ATTRIBUTE)) for op in body.ops]
            parent.ops[index : index + 1] = ops
            for result, returned in zip(call.results, return_op.operands, strict=True):
                replace_uses(module.kernel, result, returned)
    remaining_ops = [op for op in module.top.get_body().ops if op not in inlined_functions]
    calls = [op for function in remaining_ops for op in function.walk() if op.has_trait(Trait.CALL)]
    if inlined_functions.isdisjoint(map(module.get_callee, calls)):
        module.top.get_body().ops = remaining_ops
    return module


def get_inlined_module(kernel: Kernel) -> Module:
    """Return `kernel.module` with its calls inlined. It may be shared, so callers must not modify it."""
    return inline_calls(clone_module(kernel.module)) if _find_inlinable_calls(kernel.module) else kernel.module
