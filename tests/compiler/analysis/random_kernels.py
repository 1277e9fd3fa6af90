"""Generates random integer kernels, and records the values that they compute on the CPU executor."""

import contextlib
import functools
import random
from typing import NamedTuple

import numpy as np
import torch

from tritonkit.compiler.analysis.integer.strides import ANALYSIS_FAILURES, Axis, StrideAnalysis
from tritonkit.compiler.analysis.integer.translation import get_expression_graph
from tritonkit.compiler.analysis.memory_accesses import AccessKind, PointerAccess, TileAccess
from tritonkit.compiler.executor.executor import convert_arguments, iter_program_ids, run_programs
from tritonkit.compiler.executor.machine import Machine, Program
from tritonkit.compiler.executor.memory import Memory
from tritonkit.compiler.executor.registry import CallKind, implements
from tritonkit.compiler.executor.translation import translate_module
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.parser import parse_module
from tritonkit.compiler.ir.types import I1, I32, I64, get_integer_type, get_tensor_type, parse_type

EMPTY_KERNEL = """
"builtin.module"() ({
  "tt.func"() <{sym_name = "f"}> ({
  ^bb0(%a: i32, %b: i32, %c: i32, %d: i32, %x: !tt.ptr<i16>):
    "tt.return"() : () -> ()
  }) : () -> ()
}) : () -> ()
"""
BASE_TENSOR = torch.zeros(1, dtype=torch.int16)
TILE_SHAPE = (4, 4)
EDGE_VALUES = [
    -(2**31),
    -(2**31) + 1,
    -129,
    -7,
    -1,
    127,
    255,
    2**15,
    2**30 - 1,
    2**30,
    2**30 + 1,
    2**31 - 64,
    2**31 - 1,
]
SIZES = [0, 1, 2, 3, 7, 8, 9, 15, 16, 17, 24, 32, 64, 1000, 2**16, 2**20]
BINARY_OPS = "addi addi addi addi subi subi muli muli divsi divui remsi remui minsi maxsi minui maxui andi xori".split()
CONSTANT_OPERANDS = {
    "shli": [0, 2, 2, 7, 30],
    "shrsi": [1, 2, 7],
    "shrui": [1, 2, 7],
    "andi": [1, 3, 7, 127, 5, -4],
    "divsi": [2, 4, -3],
    "divui": [2, 4, -3],
    "remsi": [3, 8, -3],
    "subi": [4, 100],
}
MAX_RECORDS_PER_PROGRAM = 250


class Record(NamedTuple):
    """One execution of a `test.record` op."""

    program_id: tuple[int, int, int]
    iterations: tuple[int, ...]  # Of the enclosing loops, the outermost first.
    values: tuple[np.ndarray, ...]  # As int64, broadcast to their shapes. A pointer is its offset in bytes.


class RecordLimitError(Exception):
    pass


@implements("test.record", call_kind=CallKind.PROGRAM)
def _create_recorder(op):
    value_count = op.get_integer("value_count")

    def append_record(program, *operands):
        if len(program.tool_state) >= MAX_RECORDS_PER_PROGRAM:
            raise RecordLimitError
        values = tuple(
            np.full(value.type.shape, operand, np.int64) - BASE_TENSOR.data_ptr() * value.type.has_pointers
            for value, operand in zip(op.operands[:value_count], operands, strict=False)
        )
        program.tool_state.append((op, Record(program.id, tuple(map(int, operands[value_count:])), values)))

    return append_record


def get_strides(flow, intervals, element, grid):
    """Return the nonzero stride of `element` along each axis, or None if it is not found to be affine."""
    analysis, node = StrideAnalysis(intervals, TILE_SHAPE, grid), get_expression_graph(flow).get_expression(element)
    with contextlib.suppress(*ANALYSIS_FAILURES):
        analysis.split_indices([node])
        return {key: stride for key, stride in analysis.get_affine_terms(node).items() if isinstance(key, Axis)}
    return None


def run_kernel(module, arguments, grid):
    """Return the (op, record) pairs of a launch in execution order. A program stops at `MAX_RECORDS_PER_PROGRAM`."""
    function, machine, trace = _translate_cached(module), Machine(grid, Memory([])), []
    values = convert_arguments(module, arguments)
    for program_id in iter_program_ids(grid):
        program = Program(machine, 0, program_id, tool_state=[])
        with contextlib.suppress(RecordLimitError):
            run_programs("f", machine, [function(program, *values)])
        trace += program.tool_state
    return trace


_translate_cached = functools.lru_cache(maxsize=4)(translate_module)


class Context(NamedTuple):
    """An insertion point, and the values that are visible there."""

    builder: Builder
    indices: list[Value]  # Program ids, loop indices and loop-carried variables, as i32.
    pointers: list[Value]
    iteration_counters: list[Value]


class RandomKernel:
    """A kernel with four i32 parameters and a pointer, whose `test.record` ops stand for uses and accesses."""

    def __init__(self, seed):
        self.random, self.module = random.Random(seed), parse_module(EMPTY_KERNEL)
        self.scalar_records: list[Op] = []
        self.accesses: list[tuple[PointerAccess, PointerAccess]] = []  # Pairs whose pointers differ by a constant.
        self.tile_accesses: list[TileAccess] = []
        body = self.module.kernel.get_body()
        builder, (*self.sizes, pointer) = Builder(body.ops[0]), body.args
        self.program_ids = [builder.emit_value("tt.get_program_id", [], I32, axis=f"{n} : i32") for n in range(2)]
        self.program_count = builder.emit_value("tt.get_num_programs", [], I32, axis="0 : i32")
        self._emit_block(Context(builder, [self.program_ids[0]] * 2, [pointer], []), nesting_limit=2)

    def choose_launch(self):
        scalars = [self.random.choice(EDGE_VALUES if self._is_chosen(0.15) else SIZES) for _ in self.sizes]
        return [*scalars, BASE_TENSOR], (self.random.choice([1, 2, 5]), self.random.choice([1, 1, 1, 2]), 1)

    def _is_chosen(self, probability):
        return self.random.random() < probability

    def _emit_cast(self, builder, value, bits):
        extension = self.random.choice(["arith.extsi", "arith.extsi", "arith.extui"])
        return builder.cast(
            "arith.trunci" if bits < value.type.element.bits else extension, value, get_integer_type(bits)
        )

    def _emit_scalar(self, context, depth, bits=32):
        builder = context.builder
        if not depth:
            if self._is_chosen(0.15):
                return builder.constant(self.random.choice([1, 2, 8, 8, -3]), get_integer_type(bits))
            leaf = self.random.choice([*self.sizes, self.program_count, *context.indices, *context.indices])
            return self._emit_cast(builder, leaf, bits)
        if self._is_chosen(0.15):
            operand = self._emit_scalar(context, depth - 1, self.random.choice([8, 8, 16, 32, 64]))
            return self._emit_cast(builder, operand, bits)
        left, right = (self._emit_scalar(context, self.random.randrange(depth), bits) for _ in range(2))
        if self._is_chosen(0.12):
            return self._emit_choice(context, left, right)
        if self._is_chosen(0.25):
            name = self.random.choice(list(CONSTANT_OPERANDS))
            return builder.arith(name, left, self.random.choice(CONSTANT_OPERANDS[name]))
        return builder.arith(self.random.choice(BINARY_OPS), left, right)

    def _emit_choice(self, context, left, right):
        builder = context.builder
        compared = self.random.sample([left, right, self._emit_scalar(context, 0, left.type.bits)], 2)
        condition = builder.compare(self._choose_predicate(), *compared)
        if self._is_chosen(0.7):
            return builder.select(condition, left, right)
        branch = builder.emit_op("scf.if", [condition])
        for index, value in enumerate([left, right]):
            builder.add_region(branch)
            branch.get_body(index).ops[-1].operands.append(value)
        return branch.add_result(left.type)

    def _choose_predicate(self):
        return self.random.choice("slt slt slt sle sgt sge eq ne ult".split())

    def _emit_tensor_indices(self, builder):
        return [builder.emit_indices(get_tensor_type(TILE_SHAPE, I32, ""), dim) for dim in range(2)]

    def _emit_condition(self, context, is_tensor=False):
        builder, left = context.builder, self._emit_scalar(context, self.random.randrange(4))
        right = self.random.choice([*self.sizes, self._emit_scalar(context, 2)])
        if is_tensor:
            indices = builder.arith(self.random.choice(["addi", "subi"]), *self._emit_tensor_indices(builder))
            left = builder.arith("addi", indices, left)
        if self._is_chosen(0.2):
            left, right = (builder.cast("arith.extsi", side, I64) for side in (left, right))
        return builder.compare(self._choose_predicate(), left, right)

    def _emit_record(self, context, *values):
        operands = [*values, *context.iteration_counters]
        return context.builder.emit_op("test.record", operands, value_count=f"{len(values)} : i32")

    def _emit_prefetch_mask(self, context):
        """Record a mask that is true, or nearly so, wherever the scalar condition that it is combined with is."""
        builder, size = context.builder, self.random.choice(self.sizes)
        index = builder.arith("muli", self.random.choice(context.indices), self.random.choice([1, 4]))
        predicate = self.random.choice(["slt", "sge"])
        condition = builder.compare(predicate, builder.arith("addi", index, self.random.randrange(-1, 5)), size)
        offsets = builder.arith("addi", builder.emit_indices(get_tensor_type((4,), I32, ""), 0), index)
        mask = builder.compare(predicate, offsets, size)
        self._emit_record(context, builder.arith(self.random.choice(["andi", "andi", "ori"]), mask, condition))

    def _emit_scaled(self, builder, value, stride):
        """Return `value * stride`, or a near miss of it, in one of several forms."""
        if self._is_chosen(0.1):
            return builder.arith("muli", value, self.random.choice(self.sizes))
        stride = self.random.choice([stride] * 8 + [stride // 2, stride - 1, -stride, 2**30])
        if stride > 0 and stride.bit_count() == 1 and self._is_chosen(0.4):
            return builder.arith("shli", value, stride.bit_length() - 1)
        return builder.arith("muli", value, stride)

    def _emit_tile_index(self, context):
        """Return a scalar that tends to differ between programs and between iterations."""
        builder, program_id = context.builder, self.program_ids[0]
        if self._is_chosen(0.4):
            divide, divisor, remainder, modulus = self.random.choice(
                [("divsi", 2, "remsi", 2), ("divui", 3, "remui", 3), ("shrsi", 1, "andi", 1), ("shrui", 2, "remsi", 2)]
            )
            upper_digit = self._emit_scaled(builder, builder.arith(divide, program_id, divisor), 4)
            program_id = builder.arith("addi", upper_digit, builder.arith(remainder, program_id, modulus))
        index = builder.arith("addi", program_id, self._emit_scaled(builder, self.program_ids[1], 16))
        if self._is_chosen(0.6):
            extra = self.random.choice([context.indices[-1], context.indices[-2], self._emit_scalar(context, 2)])
            index = builder.arith("addi", index, self._emit_scaled(builder, extra, 32))
        return index

    def _emit_access(self, context):
        builder = context.builder
        rows, columns = self._emit_tensor_indices(builder)
        if self._is_chosen(0.3):
            columns = builder.arith("addi", columns, self._emit_scalar(context, 1))
        if self._is_chosen(0.15):
            columns = builder.arith(
                self.random.choice(["remsi", "minsi", "divui"]), columns, self.random.choice(self.sizes)
            )
        row_offsets = self._emit_scaled(builder, rows, self.random.choice([2, 3, 4, 8, 8]))
        offsets = builder.arith("addi", row_offsets, columns)
        offsets = builder.arith("addi", offsets, self._emit_scaled(builder, self._emit_tile_index(context), 64))
        offsets = self._emit_cast(builder, offsets, self.random.choice([8, 16, 32, 32, 32, 64]))
        if self._is_chosen(0.3):
            offsets = self._emit_cast(builder, offsets, 64)
        mask = builder.constant(1, offsets.type.with_element(I1))
        for _ in range(self.random.randrange(3)):
            bounded = self.random.choice([rows, columns, columns, offsets])
            bound = self.random.choice([*self.sizes, *(builder.constant(n, I32) for n in (2, 2, 3, 3))])
            bound = self._emit_cast(builder, bound, bounded.type.element.bits)
            comparison = builder.compare(self._choose_predicate(), bounded, bound)
            mask = builder.arith(self.random.choice(["andi"] * 5 + ["ori"]), mask, comparison)
        pointer = builder.splat_like(self.random.choice(context.pointers), offsets)
        first = builder.emit_value("tt.addptr", [pointer, offsets], pointer.type)
        distance = builder.splat_like(self.random.choice([0, 1, 4, 32, 32]), rows)
        second = builder.emit_value("tt.addptr", [first, distance], pointer.type)
        op = self._emit_record(context, mask, first, second)
        self.accesses.append(tuple(PointerAccess(op, AccessKind.STORE, each, mask) for each in (first, second)))

    def _emit_tile_access(self, context):
        builder = context.builder
        row = self._emit_scaled(builder, self._emit_tile_index(context), TILE_SHAPE[0])
        column = self._emit_scalar(context, 0) if self._is_chosen(0.4) else builder.constant(0, I32)
        op = self._emit_record(context, row, column)
        descriptor = Value(parse_type(f"!tt.tensordesc<{TILE_SHAPE[0]}x{TILE_SHAPE[1]}xi16>"), op)
        self.tile_accesses.append(TileAccess(op, AccessKind.STORE, descriptor, [row, column], descriptor))

    def _emit_block(self, context, nesting_limit):
        builder = context.builder
        scalars = [
            self._emit_scalar(context, self.random.randrange(1, 4), self.random.choice([8, 16, 32, 32, 32, 64]))
            for _ in range(8)
        ]
        self.scalar_records.append(self._emit_record(context, *scalars, *context.indices[-3:]))
        self._emit_access(context)
        self._emit_tile_access(context)
        self._emit_prefetch_mask(context)
        masks = [self._emit_condition(context, is_tensor=self._is_chosen(0.5)) for _ in range(3)]
        masks[0] = builder.arith(self.random.choice(["andi", "andi", "ori"]), masks[0], self._emit_condition(context))
        self._emit_record(context, *masks)
        if nesting_limit and self._is_chosen(0.3):
            bound = builder.compare(self._choose_predicate(), context.indices[-2], self.random.choice(self.sizes))
            condition = bound if self._is_chosen(0.5) else self._emit_condition(context)
            self._emit_block(context._replace(builder=builder.emit_if(condition)), nesting_limit - 1)
        elif nesting_limit:
            self._emit_block(self._emit_loop(context), nesting_limit - 1)

    def _emit_loop(self, context):
        """Emit a loop with a carried integer, a carried pointer and an iteration counter. Return its body's context."""
        builder, bits = context.builder, self.random.choice([8, 32, 32, 32, 32, 64])
        start, stop = (self._emit_scalar(context, self.random.randrange(2), bits) for _ in range(2))
        step = self.random.choice([1, 4, 8, self._emit_cast(builder, self.program_count, bits)])
        is_unsigned = self._is_chosen(0.1)
        initial = self._emit_scalar(context, self.random.randrange(2), self.random.choice([8, 16, 32, 32, 32, 64]))
        initial_values = [initial, self.random.choice(context.pointers), builder.constant(0, I32)]
        body, index = builder.emit_for(start, builder.arith("andi", stop, 31) if is_unsigned else stop, step)
        loop = index.owner.parent
        if is_unsigned:
            loop.properties["unsignedCmp"] = ""
        for value in initial_values:
            loop.operands.append(value)
            loop.add_result(value.type)
        variable, pointer, counter = (loop.get_body().add_arg(value.type) for value in initial_values)
        indices = [*context.indices, *(self._emit_cast(body, value, 32) for value in (index, variable))]
        inner = Context(body, indices, [*context.pointers, pointer], [*context.iteration_counters, counter])
        advance = self._emit_scalar(inner, 1) if self._is_chosen(0.3) else body.constant(1 << 12, I32)
        loop.get_body().ops[-1].operands += [
            self._emit_update(inner, variable),
            body.emit_value("tt.addptr", [pointer, advance], pointer.type),
            body.arith("addi", counter, 1),
        ]
        return inner

    def _emit_update(self, context, variable):
        builder, bits = context.builder, variable.type.bits
        increment = builder.constant(self.random.choice([-8, 1, 4, 8]), variable.type)
        if self._is_chosen(0.3):
            increment = self._emit_scalar(context, self.random.randrange(3), bits)
        updated = builder.arith(self.random.choice(["addi", "subi"]), variable, increment)
        match self.random.randrange(10):
            case 0:
                return builder.arith("subi", increment, variable)
            case 1:
                return builder.arith("addi", updated, variable)
            case 2:
                return builder.arith("addi", increment, updated)
            case 3:
                return self._emit_cast(builder, self._emit_cast(builder, updated, self.random.choice([8, 64])), bits)
        return updated
