"""Emits per-thread scalar code, for both NVIDIA and AMD.

Triton passes LLVM-dialect ops in TTGIR through unchanged, and lowers scalar arithmetic separately in each thread. This
code therefore needs no layouts, and adds no barrier and no scratch memory.
"""

from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.syntax import quote
from tritonkit.compiler.ir.types import I32, I64, Type, get_tensor_type, parse_type

_GLOBAL_POINTER, _SHARED_POINTER = parse_type("!llvm.ptr<1>"), parse_type("!llvm.ptr<3>")
_SHARED_SYMBOL = "tritonkit_shared"
_WORD_ALIGNMENT = "8 : i64"
_AMD_TICK_NS = 10


def _call_intrinsic(builder: Builder, name: str, type: Type, *operands: Value) -> Value:
    return builder.emit_value(
        "llvm.call_intrinsic",
        operands,
        type,
        intrin=quote(f"llvm.{name}"),
        op_bundle_sizes="array<i32>",
        operandSegmentSizes=f"array<i32: {len(operands)}, 0>",
    )


def _read_special_register(builder: Builder, name: str, type: Type = I32) -> Value:
    return _call_intrinsic(builder, f"nvvm.read.ptx.sreg.{name}", type)


def _read_hardware_register(builder: Builder, register: int, offset: int, bit_count: int) -> Value:
    return _call_intrinsic(
        builder, "amdgcn.s.getreg", I32, builder.constant(register | offset << 6 | (bit_count - 1) << 11, I32)
    )


def _to_pointer(builder: Builder, address: Value) -> Value:
    """Convert `address` to a pointer: to global memory if it is an i64, to shared memory if it is an i32."""
    return builder.emit_value("llvm.inttoptr", [address], _GLOBAL_POINTER if address.type == I64 else _SHARED_POINTER)


def store_word(builder: Builder, address: Value, word: Value) -> None:
    builder.emit_op("llvm.store", [word, _to_pointer(builder, address)], alignment=_WORD_ALIGNMENT)


def load_word(builder: Builder, address: Value) -> Value:
    return builder.emit_value("llvm.load", [_to_pointer(builder, address)], I64, alignment=_WORD_ALIGNMENT)


def atomic_add_word(builder: Builder, address: Value, word: Value) -> None:
    builder.emit_value(
        "llvm.atomicrmw", [_to_pointer(builder, address), word], I64, bin_op="1 : i64", ordering="2 : i64"
    )


class ThreadIntrinsics:
    """Emits reads of thread ids, clocks and other hardware state for the target of `module`."""

    def __init__(self, module: Module) -> None:
        self._module = module
        vendor, _, self._architecture = module.top.get_string("ttg.target").partition(":")
        self._is_amd = vendor == "hip"
        self.warp_size = module.top.get_integer("ttg.threads-per-warp")
        self.cta_count = module.top.get_integer("ttg.num-ctas")

    def emit_thread_id(self, builder: Builder) -> Value:
        """Emit the thread's index in the whole block, regardless of its partition."""
        return (
            _call_intrinsic(builder, "amdgcn.workitem.id.x", I32)
            if self._is_amd
            else _read_special_register(builder, "tid.x")
        )

    def emit_partition_thread_id(self, builder: Builder, warp_count: int) -> Value:
        """Emit the thread's index in its partition of `warp_count` warps.

        The first warp of a partition is assigned only during lowering, so the index is read from a range tensor that
        has one element per thread.
        """
        layout = f"sizePerThread = [1], threadsPerWarp = [{self.warp_size}], warpsPerCTA = [{warp_count}], order = [0]"
        type = get_tensor_type((warp_count * self.warp_size,), I32, f"#ttg.blocked<{{{layout}}}>")
        per_thread_type = parse_type("!llvm.struct<(i32)>")
        registers = builder.emit_value(
            "builtin.unrealized_conversion_cast", [builder.emit_indices(type, 0)], per_thread_type
        )
        return builder.emit_value("llvm.extractvalue", [registers], I32, position="array<i64: 0>")

    def emit_lane_id(self, builder: Builder) -> Value:
        return builder.arith("andi", self.emit_thread_id(builder), self.warp_size - 1)

    def emit_warp_id(self, builder: Builder) -> Value:
        return builder.arith("divui", self.emit_thread_id(builder), self.warp_size)

    def emit_linear_program_id(self, builder: Builder) -> Value:
        def emit_grid_query(name: str, axis: int) -> Value:
            return builder.emit_value(name, [], I32, axis=f"{axis} : i32")

        program_id = emit_grid_query("tt.get_program_id", 2)
        for axis in (1, 0):
            program_id = builder.arith("muli", program_id, emit_grid_query("tt.get_num_programs", axis))
            program_id = builder.arith("addi", program_id, emit_grid_query("tt.get_program_id", axis))
        return program_id

    def emit_cluster_rank(self, builder: Builder) -> Value:
        return (
            _read_special_register(builder, "cluster.ctarank")
            if self.cta_count > 1 and not self._is_amd
            else builder.constant(0, I32)
        )

    def read_cycle_counter(self, builder: Builder) -> Value:
        """Emit a read of the 64-bit cycle counter, which is local to each multiprocessor."""
        return (
            _call_intrinsic(builder, "readcyclecounter", I64)
            if self._is_amd
            else _read_special_register(builder, "clock64", I64)
        )

    def read_global_timer(self, builder: Builder) -> Value:
        """Emit a read of the device-wide timer, in nanoseconds. Its resolution is coarser than a cycle."""
        if self._is_amd:
            return builder.arith("muli", _call_intrinsic(builder, "readsteadycounter", I64), _AMD_TICK_NS)
        return _read_special_register(builder, "globaltimer", I64)

    def emit_multiprocessor_id(self, builder: Builder) -> Value:
        if not self._is_amd:
            return _read_special_register(builder, "smid")
        if not self._architecture.startswith("gfx9"):
            return _read_hardware_register(builder, 23, 10, 11)  # HW_ID1: workgroup processor, shader array and engine.
        die = builder.arith("shli", _read_hardware_register(builder, 20, 0, 4), 8)  # XCC_ID.
        compute_unit = _read_hardware_register(builder, 4, 8, 8)  # HW_ID: compute unit, shader array and engine.
        return builder.arith("ori", die, compute_unit)

    def emit_shared_base(self, builder: Builder) -> Value:
        """Emit the start address of the block's shared memory, which every external shared array aliases."""
        body = self._module.top.get_body()
        if not any(op.get_string("sym_name") == _SHARED_SYMBOL for op in body.ops):
            properties = {
                "addr_space": "3 : i32",
                "alignment": "16 : i64",
                "global_type": "!llvm.array<0 x i8>",
                "linkage": "#llvm.linkage<external>",
                "sym_name": quote(_SHARED_SYMBOL),
            }
            body.ops.append(Op("llvm.mlir.global", properties=properties, regions=[[]], parent=body))
        symbol = builder.emit_value("llvm.mlir.addressof", [], _SHARED_POINTER, global_name=f"@{_SHARED_SYMBOL}")
        return builder.emit_value("llvm.ptrtoint", [symbol], I32)
