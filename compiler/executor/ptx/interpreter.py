"""Runs PTX on many lanes at once. A lane is one execution of an inline assembly block by one thread.

The lanes with the lowest program counter run next, so diverged lanes reconverge. Atomics apply in lane order.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tritonkit.compiler.analysis.memory_accesses import STORE_WAIT
from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.executor.memory import Memory
from tritonkit.compiler.executor.ops.memory import apply_in_order, compare_and_swap_in_order
from tritonkit.compiler.executor.ptx.arithmetic import find_operation
from tritonkit.compiler.executor.ptx.operations import DTYPES
from tritonkit.compiler.executor.ptx.parser import Code, Instruction, PtxFunction, split_operand_members
from tritonkit.compiler.executor.ptx.registers import (
    Registers,
    compile_predicate_writer,
    compile_reader,
    compile_writer,
    create_registers,
    parse_address,
)
from tritonkit.compiler.executor.registry import make_unsupported_error
from tritonkit.compiler.executor.values import Array, to_bits

MAX_BACKWARD_BRANCHES = 100_000
"""Per `Routine.run` call. No other program runs during it, so a loop that waits for one would never end."""

# Every access in the executor is immediately visible, so fences, sleeps and prefetches are no-ops. So is
# `cvta.param`, whose result only a prefetch can use here, and `createpolicy`, whose result is only a cache hint.
_NO_OPERATION = re.compile(
    r"(griddepcontrol|fence|membar|nanosleep|prefetch|cp\.async\.bulk\.prefetch|cvta\.param|createpolicy)\..*"
    r"|bar\.(sync|warp\.sync|arrive)"
)
_GLOBAL_ACCESS = re.compile(
    r"(?P<opcode>ld|st|atom|red)(?P<ordering>(\.(volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys))*)(\.global)?"
    r"(\.(nc|ca|cg|cs|lu|wb|wt|L[12]::(evict_\w+|no_allocate|cache_hint|\d+B)))*(\.v[24])?"
    r"(\.(?P<update>add|min|max|and|or|xor|exch|cas))?\.(?P<type>[bus](8|16|32|64)|f32|f64)"
)
_CARRY_ARITHMETIC = re.compile(
    r"(?P<opcode>add|sub|mad)(?P<reads_flag>c)?(\.(?P<half>lo|hi))?(?P<writes_flag>\.cc)?\.(?P<type>[us](32|64))"
)
_CARRY_FLAG = "CC.CF"
_ATOMIC_UFUNCS: dict[str, np.ufunc | None] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": None,
}


class ProgramExit(Exception):
    """Raised when a lane executes `exit`."""


@dataclass
class Frame:
    """The state of one `Routine.run` call. `registers` includes special registers, and parameters as "name+offset"."""

    registers: Registers
    lane_count: int
    memory: Memory | None = None
    functions: Mapping[str, Function] = field(default_factory=dict)


Handler = Callable[[Frame, Array], None]


class _Step(NamedTuple):
    guard: Callable[[Registers, Array], Array] | None
    handler: Handler | None
    target: int | None  # The instruction index that a branch jumps to.


def _split_by_region(frame: Frame, addresses: Array, type_name: str) -> Iterator[tuple[Array, Array, Array | slice]]:
    """Yield each region's elements, the indices accessed in it, and the corresponding selection of `addresses`."""
    assert frame.memory
    dtype = DTYPES[type_name]
    if (addresses % dtype.itemsize).any():
        raise KernelFailed(f"inline assembly accessed a {type_name} at a misaligned address")
    for region, selection in frame.memory.split_by_region(
        addresses, int(addresses.min()), int(addresses.max()), dtype.itemsize
    ):
        region.is_dirty = True
        yield region.get_elements(dtype), region.to_indices(addresses[selection], dtype.itemsize), selection


def _compile_global_access(match: re.Match[str], operands: tuple[str, ...]) -> Handler:
    opcode, update, type_name = match["opcode"], match["update"], match["type"]
    has_result = opcode in ("ld", "atom")
    base, offset = parse_address(operands[has_result])
    read_base, dtype = compile_reader(base, "s64"), DTYPES[type_name]
    writers = [compile_writer(member) for member in split_operand_members(operands[0])] if has_result else []
    readers = [
        compile_reader(member, type_name)
        for operand in operands[1 + has_result : len(operands) - ("cache_hint" in match[0])]
        for member in split_operand_members(operand)
    ]

    def access(frame: Frame, lanes: Array) -> None:
        addresses = read_base(frame.registers, lanes) + offset
        sources = [read(frame.registers, lanes) for read in readers]
        for member_index in range(len(readers) if opcode == "st" else max(len(writers), 1)):
            old = np.zeros(len(lanes), dtype)
            for elements, indices, selection in _split_by_region(
                frame, addresses + member_index * dtype.itemsize, type_name
            ):
                if opcode == "ld":
                    old[selection] = elements[indices]
                elif opcode == "st":
                    elements[indices] = sources[member_index][selection]
                elif update == "cas":
                    old[selection] = compare_and_swap_in_order(
                        elements, indices, *(source[selection] for source in sources)
                    )
                else:
                    old[selection] = apply_in_order(_ATOMIC_UFUNCS[update], elements, indices, sources[0][selection])
            if writers:
                writers[member_index](frame.registers, lanes, old)

    return access


def _compile_parameter_access(opcode: str, operands: tuple[str, ...]) -> Handler:
    register, address = operands if opcode == "ld" else reversed(operands)
    parameter = "{}+{}".format(*parse_address(address))
    read = compile_reader(register, "b64")

    def load(frame: Frame, lanes: Array) -> None:
        if parameter not in frame.registers:
            raise KernelFailed(f"inline assembly read the parameter {address}, which has no value")
        frame.registers[register][lanes] = frame.registers[parameter][lanes]

    def store(frame: Frame, lanes: Array) -> None:
        frame.registers[parameter][lanes] = read(frame.registers, lanes)

    return load if opcode == "ld" else store


def _compile_call(result: str, name: str, arguments: str) -> Handler:
    readers = [compile_reader(argument, "b64") for argument in split_operand_members(arguments)]

    def call(frame: Frame, lanes: Array) -> None:
        callee, registers = frame.functions[name], create_registers(len(lanes))
        registers.update({key: values[lanes] for key, values in frame.registers.items() if key.startswith("%")})
        registers.update(zip(callee.parameters, (read(frame.registers, lanes) for read in readers), strict=True))
        callee.routine.run(Frame(registers, len(lanes), frame.memory, frame.functions))
        for key, values in registers.items():
            if key.startswith(callee.result + "+"):
                frame.registers[result.strip("()") + key.removeprefix(callee.result)][lanes] = values

    return call


def _compile_butterfly_shuffle(result: str, source: str, lane_mask: str, *_: str) -> Handler:
    """The lanes of a frame must be whole warps, and a shuffle must have no clamp and no segments."""
    read, read_mask, write = compile_reader(source, "b32"), compile_reader(lane_mask, "u32"), compile_writer(result)

    def shuffle(frame: Frame, lanes: Array) -> None:
        registers = frame.registers
        write(registers, lanes, read(registers, lanes ^ read_mask(registers, lanes)))

    return shuffle


def _compile_stop(mnemonic: str) -> Handler:
    def stop(*_: object) -> None:
        raise ProgramExit if mnemonic == "exit" else KernelFailed("inline assembly executed trap")

    return stop


def _compile_kernel_access(instruction: Instruction) -> Handler | None:
    """Return the handler of an instruction that affects more than the lane's own registers, or None."""
    mnemonic, operands = instruction.mnemonic, instruction.operands
    if match := _GLOBAL_ACCESS.fullmatch(mnemonic):
        return _compile_global_access(match, operands)
    if re.fullmatch(r"(ld|st)\.param\.[bu](32|64)", mnemonic):
        return _compile_parameter_access(mnemonic[:2], operands)
    if mnemonic == "shfl.sync.bfly.b32":
        return _compile_butterfly_shuffle(*operands)
    if mnemonic == "call":
        return _compile_call(*operands)
    return _compile_stop(mnemonic) if mnemonic == "exit" else None


def _compile_plain_access(instruction: Instruction) -> Handler | None:
    """Return the handler of a load or a store without ordering. Any other access depends on which threads run it."""
    match = _GLOBAL_ACCESS.fullmatch(instruction.mnemonic)
    is_plain = match and match["opcode"] in ("ld", "st") and not match["ordering"]
    return _compile_global_access(match, instruction.operands) if match and is_plain else None


def _compile_carry_arithmetic(match: re.Match[str], operands: tuple[str, ...]) -> Handler:
    """Compile `add.cc`, `subc`, `madc` and the like. For a subtraction, the flag is a borrow."""
    type_name, write = match["type"], compile_writer(operands[0])
    readers = [compile_reader(operand, type_name) for operand in operands[1:]]
    product = find_operation(f"mul.{match['half']}.{type_name}")

    def compute(frame: Frame, lanes: Array) -> None:
        *factors, second = (read(frame.registers, lanes) for read in readers)
        first, second = to_bits(product.function(*factors) if product else factors[0]), to_bits(second)
        flag = (frame.registers[_CARRY_FLAG][lanes] * bool(match["reads_flag"])).astype(first.dtype)
        result = first - second - flag if match["opcode"] == "sub" else first + second + flag
        write(frame.registers, lanes, result)
        if match["writes_flag"]:
            has_wrapped = result > first if match["opcode"] == "sub" else result < first
            frame.registers[_CARRY_FLAG][lanes] = has_wrapped | (result == first) & (flag != 0)

    return compute


def _compile_arithmetic(instruction: Instruction) -> Handler | None:
    if (match := _CARRY_ARITHMETIC.fullmatch(instruction.mnemonic)) and (match["reads_flag"] or match["writes_flag"]):
        return _compile_carry_arithmetic(match, instruction.operands)
    operation = find_operation(instruction.mnemonic)
    if not operation or len(instruction.operands) != 1 + len(operation.source_types):
        return None
    compile_destination = compile_predicate_writer if instruction.mnemonic.startswith("setp") else compile_writer
    write, function = compile_destination(instruction.operands[0]), operation.function
    readers = list(map(compile_reader, instruction.operands[1:], operation.source_types))

    def compute(frame: Frame, lanes: Array) -> None:
        registers = frame.registers
        write(registers, lanes, function(*[read(registers, lanes) for read in readers]))

    return compute


class Routine:
    def __init__(self, code: Code, *, is_isolated: bool) -> None:
        """With `is_isolated`, reject instructions whose effect depends on the other lanes."""
        self._steps = [self._compile_step(instruction, code, is_isolated) for instruction in code.instructions]

    @staticmethod
    def _compile_step(instruction: Instruction, code: Code, is_isolated: bool) -> _Step:
        guard, mnemonic = compile_reader(instruction.guard, "pred") if instruction.guard else None, instruction.mnemonic
        if mnemonic in ("bra", "bra.uni") and instruction.operands[0] in code.labels:
            return _Step(guard, None, code.labels[instruction.operands[0]])
        if mnemonic == "ret" and not is_isolated:
            return _Step(guard, None, len(code.instructions))
        text = f"{mnemonic} {', '.join(instruction.operands)}"
        if _NO_OPERATION.fullmatch(mnemonic) or STORE_WAIT.match(text):
            return _Step(None, None, None)
        if mnemonic == "trap":
            return _Step(guard, _compile_stop(mnemonic), None)
        compile_access = _compile_plain_access if is_isolated else _compile_kernel_access
        handler = _compile_arithmetic(instruction) or compile_access(instruction)
        if not handler:
            raise make_unsupported_error(f"the inline assembly {text[:60]!r}")
        return _Step(guard, handler, None)

    def run(self, frame: Frame) -> None:
        waiting: dict[int, Array] = {}  # Suspended lanes, by the index of the instruction at which they resume.
        index, lanes, branch_count = 0, np.arange(frame.lane_count), 0

        def suspend(resume_index: int, suspended_lanes: Array) -> None:
            if len(suspended_lanes):
                waiting[resume_index] = (
                    np.union1d(waiting[resume_index], suspended_lanes) if resume_index in waiting else suspended_lanes
                )

        while index < len(self._steps):
            guard, handler, target = self._steps[index]
            is_active = guard(frame.registers, lanes) if guard else None
            active = lanes if is_active is None else lanes[is_active]
            index += 1
            if handler and len(active):
                handler(frame, active)
            elif target is not None and len(active):
                suspend(target, active)
                lanes = lanes[:0] if is_active is None else lanes[~is_active]
                branch_count += target < index
                if branch_count > MAX_BACKWARD_BRANCHES:
                    raise make_unsupported_error(f"inline assembly that loops over {MAX_BACKWARD_BRANCHES:,} times")
            if waiting and (not len(lanes) or min(waiting) <= index):
                suspend(index, lanes)
                lanes = waiting.pop(index := min(waiting))


class Function(NamedTuple):
    result: str
    parameters: tuple[str, ...]
    routine: Routine


def compile_function(function: PtxFunction) -> Function:
    return Function(function.result, function.parameters, Routine(function.code, is_isolated=False))
