"""Inline PTX for which the mapping of elements to threads does not matter."""

import copy
import math
import re
import time
from typing import Any

import numpy as np

from tritonkit.compiler.executor.ptx.binding import Binding
from tritonkit.compiler.executor.ptx.interpreter import Frame, Routine
from tritonkit.compiler.executor.ptx.parser import parse_code
from tritonkit.compiler.executor.registry import CallKind, Function, implements, make_unsupported_error
from tritonkit.compiler.executor.values import get_batch_shape
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.ops import Trait

_CLOCK_REGISTERS = ("%globaltimer", "%clock64", "%clock")


def _reject_special_registers(text: str) -> None:
    """Raise if `text` reads a special register other than a clock or `%smid`, which reads as zero.

    A name that starts with "%" is a special register unless `text` declares it.
    """
    declared = re.findall(r"%[A-Za-z_]+", " ".join(re.findall(r"\.reg[^;]*", text)))
    for name in re.findall(r"%\w+", re.sub(r"//.*", "", text)):
        if name not in (*_CLOCK_REGISTERS, "%smid") and re.sub(r"\d.*", "", name) not in declared:
            raise make_unsupported_error(f"inline assembly that reads {name}")


def has_memory_operand(op: Op) -> bool:
    return any(
        "[" in operand for line in parse_code(op.get_string("asm_string")).instructions for operand in line.operands
    )


@implements("tt.elementwise_inline_asm", call_kind=CallKind.PROGRAM)
def build_inline_asm(op: Op) -> Function:
    text = op.get_string("asm_string")
    routine, program_binding = Routine(parse_code(text), is_isolated=True), Binding(op)
    _reject_special_registers(text)
    if has_memory_operand(op) and any(outer.has_trait(Trait.WHILE) for outer in op.iter_ancestors()):
        raise make_unsupported_error("inline assembly that accesses memory in a `while` loop, which may be a wait")
    clock_registers, shape = [name for name in _CLOCK_REGISTERS if name in text], op.result.type.shape
    element_count, pack = math.prod(shape), op.get_integer("packed_element")
    program_indices = np.resize(np.arange(element_count), (-(-element_count // pack), pack))

    def run(program: Any, *values: Any) -> Any:
        binding, indices = program_binding, program_indices
        if batch_shape := max((get_batch_shape(value, len(shape)) for value in values), default=()):
            binding = copy.copy(program_binding)
            binding.shape = batch_shape + shape
            indices = (np.arange(*batch_shape)[:, None, None] * element_count + indices).reshape(-1, pack)
        registers = binding.load_operands(values, indices)
        for name in clock_registers:
            registers[name].fill(time.perf_counter_ns())
        routine.run(Frame(registers, len(indices), program.machine.memory))
        return binding.store_results(registers, indices)

    return run
