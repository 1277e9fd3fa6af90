"""Counts the instructions that each op is lowered to, and the shared-memory wavefronts that they take.

Shared-memory addresses are evaluated from the lowered code for every thread, so the swizzles that Triton chooses for
layout conversions and reductions need no model. A value that is not a function of the thread index evaluates to 0.
"""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonkit.compiler.compat.implicit_barriers import BarrierKind
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.compat.lowering import iter_lowered_instructions
from tritonkit.compiler.compat.targets import Target
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.portable import get_original_ops
from tritonkit.compiler.performance.hardware import MAX_VECTOR_BYTES, get_bank_count
from tritonkit.compiler.performance.transactions import INACTIVE, count_wavefronts


@dataclass
class InstructionMix:
    """The instructions with which one warp executes an op. The wavefronts are summed over the op's warps."""

    integer: float = 0
    other: float = 0
    special: float = 0
    float64: float = 0
    float32_replacements: float = 0
    global_accesses: int = 0
    barriers: int = 0
    shuffles: int = 0
    shared_wavefronts: int = 0
    min_shared_wavefronts: int = 0


_STATEMENT = re.compile(r"(?:(%\S+) = )?([\w.]+)(.*)")
_OPERAND = re.compile(r"%[\w.$-]+")
_INTEGER_CONSTANT = re.compile(r"\((-?\d+|true|false)(?: : i\w+)?\)")
_DATA_TYPE = re.compile(r"(?:vector<(\d+)x)?(?:(?:i|b?f)(\d+)|!llvm\.ptr)")
_COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le, "gt": operator.gt}
_COMPARISONS["ge"] = operator.ge
_INTEGER_OPS: dict[str, Callable[..., Any]] = {
    "llvm.add": operator.add,
    "llvm.sub": operator.sub,
    "llvm.mul": operator.mul,
    "llvm.and": operator.and_,
    "llvm.or": operator.or_,
    "llvm.xor": operator.xor,
    "llvm.shl": operator.lshift,
    "llvm.select": np.where,
    **dict.fromkeys(["llvm.lshr", "llvm.ashr"], operator.rshift),
    **dict.fromkeys(["llvm.udiv", "llvm.sdiv"], operator.floordiv),
    **dict.fromkeys(["llvm.urem", "llvm.srem"], operator.mod),
}
_IDENTITY_OPS = re.compile(r"llvm\.([sz]ext|trunc|bitcast|ptrtoint|inttoptr|addrspacecast)|rocdl\.readfirstlane")
_FREE_OPS = re.compile(r"llvm\.(mlir\.|insert|extract|shufflevector|func|intr\.assume)")
_GLOBAL_ACCESS = re.compile(
    r"\b(ld|st|atom|red)(\.[\w:]+)*\.global|cp\.async\.c[ag]|buffer\.(load|store|atomic)|(global|cluster)\.load"
    r"|^llvm\.(load|store|atomicrmw|cmpxchg|intr\.masked).*ptr<1>"
)
_SHARED_ASSEMBLY = re.compile(
    r"(?:@\$(?P<predicate>\d+) )?(?P<name>(?:ld|st|atom|red)(?:matrix)?\.[\w.:]*shared[\w.:]*|cp\.async\.c[ag])"
    r"[^\[;]*\[ ?\$(?P<address>\d+)(?: \+ (?P<offset>\d+))?(?:.*\], 0x(?P<size>\w+))?"
)
_SHUFFLE = re.compile(r"shfl\.sync|redux\.sync|ds_bpermute|ds_swizzle|permlane")
_CALL = re.compile(r"llvm\.(call|intr\.|fdiv)|rocdl\.(exp|log|sqrt|rsq|rcp)")
_SPECIAL_FUNCTION = re.compile(r"approx|fast|exp2|rsq|rcp|amdgcn\.(log|sqrt)|rocdl\.(log|sqrt)")
_SIMPLE_FUNCTION = re.compile(
    r"abs|max|min|fma|fmuladd|floor|ceil|rint|trunc|copysign|mulhi|prmt|perm|cvt|2bf16|div\.full"
)
_LONG_FUNCTION = re.compile(r"erf|tanh|pow|gamma")  # In fp64, these take about twice the instructions of the others.
# Approximate lengths of the sequences that the math libraries and ptxas emit.
_FUNCTION_INSTRUCTIONS, _DIVISION_INSTRUCTIONS = 24, 10
_FLOAT64_CONVERSION_COST = 4  # Conversions have a quarter of the throughput of other fp64 instructions.
_MATRIX_ROWS = 8  # For each matrix of `ldmatrix` or `stmatrix`, eight lanes give the address of a 16-byte row.


def _get_type_bytes(text: str) -> int:
    """Return the size of the first scalar, pointer or vector type in `text`."""
    match = _DATA_TYPE.search(text)
    return int(match[1] or 1) * max(int(match[2] or 64) // 8, 1) if match else 1


class _InstructionCounter:
    def __init__(self, target: Target, warp_count: int) -> None:
        self._target, self._thread_indices = target, np.arange(warp_count * target.warp_size)
        self._values: dict[str, Any] = {}  # The values that depend only on constants and the thread index.
        self._products: set[str] = set()

    def _evaluate(self, name: str, rest: str, operands: list[Any]) -> Any:
        """Return the result of an integer or pointer instruction for each thread, or None if it is not one."""
        if name in _INTEGER_OPS:
            return _INTEGER_OPS[name](*operands)
        if name == "llvm.getelementptr":
            literal = re.search(r"\[(-?\d+)\]", rest)
            return operands[0] + (int(literal[1]) if literal else operands[-1]) * _get_type_bytes(rest.split(", ")[-1])
        if name == "llvm.icmp":
            return _COMPARISONS[rest.split('"')[1][-2:]](*operands).astype(np.int64)
        if name == "llvm.mlir.constant" and (constant := _INTEGER_CONSTANT.match(rest)):
            return np.int64({"true": "1", "false": "0"}.get(constant[1], constant[1]))
        if name.endswith(("tid.x", "workitem.id.x")) and "ntid" not in name:
            return self._thread_indices
        if name == "nvvm.shfl.sync" and "idx" in rest:  # Makes the warp index uniform.
            return operands[1]
        if _IDENTITY_OPS.match(name) or "readfirstlane" in rest:
            return operands[0]
        return np.int64(0) if name == "llvm.mlir.addressof" else None

    def _decode_shared_access(self, name: str, rest: str, operands: list[Any]) -> tuple[Any, int, Any, bool] | None:
        """Return the addresses, vector bytes and predicate of a shared-memory access, and whether it can broadcast."""
        lanes = self._thread_indices % self._target.warp_size
        if name in ("nvvm.ldmatrix", "nvvm.stmatrix"):
            count = re.search(r"num = (\d)", rest)
            return (
                operands[0],
                MAX_VECTOR_BYTES,
                lanes < _MATRIX_ROWS * (int(count[1]) if count else len(operands) - 1),
                False,
            )
        if name == "llvm.inline_asm" and (access := _SHARED_ASSEMBLY.search(rest)):
            inputs: list[Any] = [None] * rest.split('"')[3].count("=") + operands
            addresses = inputs[int(access["address"])] + int(access["offset"] or 0)
            if access["size"]:
                return addresses, int(access["size"], 16), True, False
            if matrices := re.search(r"matrix.*\.x(\d)", access["name"]):
                return addresses, MAX_VECTOR_BYTES, lanes < _MATRIX_ROWS * int(matrices[1]), False
            vector = re.search(r"(?:\.v(\d))?\.[a-z]+(\d+)\w*$", access["name"])
            vector_bytes = int(vector[1] or 1) * int(vector[2]) // 8 if vector else 4
            predicate = inputs[int(access["predicate"])] if access["predicate"] else True
            return addresses, vector_bytes, predicate, access["name"].startswith("ld")
        if "ptr<3>" in rest and name == "llvm.store":
            return operands[1], _get_type_bytes(rest.rpartition(" : ")[2]), True, False
        if name == "llvm.load" and "ptr<3> ->" in rest:
            return operands[0], _get_type_bytes(rest.rpartition("->")[2]), True, True
        return None

    def _count_arithmetic(self, mix: InstructionMix, name: str, rest: str) -> None:
        is_special = bool(_SPECIAL_FUNCTION.search(name + rest))
        is_function = bool(_CALL.match(name)) and not _SIMPLE_FUNCTION.search(name + rest)
        length = _DIVISION_INSTRUCTIONS if re.search("div|sqrt", name + rest) else _FUNCTION_INSTRUCTIONS
        if "f64" in rest and name not in ("llvm.load", "llvm.store", "llvm.br", "llvm.cond_br", "llvm.inline_asm"):
            is_conversion = " to " in rest
            mix.float64 += length * is_function * bool(_LONG_FUNCTION.search(rest))
            mix.float64 += length if is_function else _FLOAT64_CONVERSION_COST if is_conversion else 1
            mix.float32_replacements += length / 3 if is_function else not is_conversion
        elif is_function:
            mix.special += 1
            mix.other += 2 if is_special else length
        elif name == "llvm.inline_asm" and "mma" not in rest:
            mix.special += is_special
            mix.other += rest.count(";") * ("// wait" not in rest)
        else:
            mix.other += 1

    def add_instruction(self, text: str, mix: InstructionMix, warp_count: int) -> None:
        """Evaluate the instruction `text`, which `warp_count` warps execute, and add it to `mix`."""
        if not (statement := _STATEMENT.match(text.replace("\\0A\\09", " "))):
            return
        result, name, rest = statement.groups()
        self._values.pop(result, None)  # Each function numbers its values from 0.
        self._products.discard(result)
        if _FREE_OPS.match(name) and name not in ("llvm.mlir.constant", "llvm.mlir.addressof"):
            return
        entries = [self._values.get(operand, (np.int64(0), False)) for operand in _OPERAND.findall(rest)]
        operands, is_static = [value for value, _ in entries], all(is_static for _, is_static in entries)
        if (value := self._evaluate(name, rest, operands)) is not None:
            self._values[result] = value, is_static
            if not is_static and not _IDENTITY_OPS.match(name):  # The others are folded or hoisted.
                is_division = name.endswith(("div", "rem")) and not entries[1][1]
                mix.integer += _DIVISION_INSTRUCTIONS if is_division else 1
                mix.shuffles += name == "nvvm.shfl.sync"
            return
        if name == "llvm.fmul":
            self._products.add(result)
        elif name in ("llvm.fadd", "llvm.fsub") and (fused := self._products.intersection(_OPERAND.findall(rest))):
            self._products.remove(min(fused))  # The two become one multiply-add.
            return
        is_global = bool(_GLOBAL_ACCESS.search(name + rest))
        mix.global_accesses += is_global
        if access := self._decode_shared_access(name, rest, operands):
            self._count_shared_access(mix, warp_count, *access)
        elif re.search(BarrierKind.WARPS.value, text):
            mix.barriers += 1
        elif _SHUFFLE.search(text):
            mix.shuffles += 1
        elif not is_global and name != "llvm.mlir.constant":
            self._count_arithmetic(mix, name, rest)

    def _count_shared_access(
        self, mix: InstructionMix, warp_count: int, address: Any, vector_bytes: int, predicate: Any, can_broadcast: bool
    ) -> None:
        addresses = np.where(predicate, address & 0xFFFFFF, np.full_like(self._thread_indices, INACTIVE))
        wavefronts, min_wavefronts = count_wavefronts(
            addresses.reshape(-1, self._target.warp_size)[:warp_count],
            min(1 << (vector_bytes - 1).bit_length(), MAX_VECTOR_BYTES),
            get_bank_count(self._target),
            can_broadcast=can_broadcast,
        )
        instruction_count = -(-vector_bytes // MAX_VECTOR_BYTES)
        mix.other += instruction_count
        mix.shared_wavefronts += wavefronts * instruction_count
        mix.min_shared_wavefronts += min_wavefronts * instruction_count


def count_instructions(kernel: Kernel, target: Target) -> dict[Op, InstructionMix]:
    """Return the instruction mix of each op of `kernel.module`."""
    ops = get_original_ops(kernel.module)
    warp_counts = [kernel.module.get_warp_count(op) if op.parent else 1 for op in ops]
    counter, mixes = _InstructionCounter(target, max(warp_counts)), defaultdict[Op, InstructionMix](InstructionMix)
    with np.errstate(all="ignore"):
        for op_index, text in iter_lowered_instructions(kernel):
            counter.add_instruction(text, mixes[ops[op_index or 0]], warp_counts[op_index or 0])
    return mixes
