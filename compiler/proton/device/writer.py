"""Emits the device code that fills a trace buffer. `buffer_layout` describes the buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tritonkit.compiler.analysis.partitions import get_partitions
from tritonkit.compiler.compat.versions import get_barrier_op
from tritonkit.compiler.ir.builder import Builder, refresh_signature
from tritonkit.compiler.ir.nodes import Block, Module, Op, Value
from tritonkit.compiler.ir.ops import Trait, WarpSpecializeOp
from tritonkit.compiler.ir.types import I32, I64
from tritonkit.compiler.proton.device.buffer_layout import RECORD_COUNT_WORD, WORD_BYTES, BufferFormat, TraceParameters
from tritonkit.compiler.transforms import intrinsics
from tritonkit.compiler.transforms.intrinsics import ThreadIntrinsics
from tritonkit.compiler.transforms.state_threading import State

_PARAMETER_NAMES = TraceParameters._fields


class TraceWriter:
    """Appends `TraceParameters` to the kernel's parameters, passes them to each partition, and emits the writes.

    The state of a warp is a list of SSA values: the number of free records, the end address of its row, one variable
    for each of `hot_words`, and the summary distributed over the warp's lanes. Distributing it saves registers, but
    selecting a lane in a loop is slow and can make the compiler emit divergent code, so every word that a loop updates
    must be in `hot_words`.
    """

    def __init__(self, module: Module, format: BufferFormat, hot_words: Sequence[int] = ()) -> None:
        self.module, self.format, self.threads = module, format, ThreadIntrinsics(module)
        self._hot_word_slots = {word: slot for slot, word in enumerate(hot_words, 2)}
        self._first_distributed_slot = 2 + len(hot_words)
        entry = module.kernel.get_body()
        values = [entry.add_arg(I64 if name == "address" else I32) for name in _PARAMETER_NAMES]
        self._parameters = {entry: dict(zip(_PARAMETER_NAMES, values, strict=True))}
        refresh_signature(module.kernel)
        for op in module.top.walk():
            if op.has_trait(Trait.WARP_SPECIALIZE):
                WarpSpecializeOp(op).capturing_op.operands += values
        for block, *_ in list(get_partitions(module))[1:]:
            self._parameters[block] = {
                name: block.add_arg(value.type) for name, value in zip(_PARAMETER_NAMES, values, strict=True)
            }

    def get_parameter(self, name: str) -> Value:
        return self._parameters[self.module.kernel.get_body()][name]

    def emit_initial_state(self, builder: Builder, entry: Block, *, has_records: bool) -> State:
        """Return the state of a warp that starts in `entry`. Without `has_records`, its capacity is 0."""
        row_locator = self._locate_row(builder, entry)
        free_records = row_locator.emit_capacity() if has_records else builder.constant(0, I32)
        row_end = _add_offset(
            builder,
            row_locator.emit_shared_address() if self.format.in_shared else row_locator.emit_global_address(),
            row_locator.emit_row_bytes(),
        )
        register_count = len(self._hot_word_slots) - (-self.format.summary_words // self.threads.warp_size)
        return [free_records, row_end, *[builder.constant(0, I64)] * register_count]

    def append_records(
        self, builder: Builder, state: State, emit_records: Callable[[Builder], list[Value]], record_count: int
    ) -> State:
        """Append all `record_count` records of `emit_records`, or none if they do not fit.

        If they do not fit, the cost is one untaken branch and the records are not computed.
        """
        free_records, row_end = state[:2]
        branch = builder.emit_op("scf.if", [builder.compare("uge", free_records, record_count)])
        body = builder.add_region(branch)
        first_address = body.arith(
            "subi", row_end, body.cast("arith.extui", body.arith("muli", free_records, WORD_BYTES), row_end.type)
        )
        # All lanes store the same word, which is one memory transaction.
        for index, record in enumerate(emit_records(body)):
            intrinsics.store_word(body, body.arith("addi", first_address, index * WORD_BYTES), record)
        branch.get_body().ops[-1].operands.append(body.arith("subi", free_records, record_count))
        builder.add_region(branch)
        branch.get_body(1).ops[-1].operands.append(free_records)
        return [branch.add_result(I32), *state[1:]]

    def add_to_summary(
        self, builder: Builder, state: State, word: int, amount: Value, operation: str = "addi"
    ) -> State:
        """Add `amount` to the summary word with index `word`. `operation` applies to hot words only."""
        if word not in self._hot_word_slots:
            return self._add_in_lane(builder, state, word, amount)
        slot = self._hot_word_slots[word]
        return [*state[:slot], builder.arith(operation, state[slot], amount), *state[slot + 1 :]]

    def _add_in_lane(self, builder: Builder, state: State, word: int, amount: Value) -> State:
        register, lane = divmod(word, self.threads.warp_size)
        slot = self._first_distributed_slot + register
        lane_amount = builder.select(builder.compare("eq", self.threads.emit_lane_id(builder), lane), amount, 0)
        return [*state[:slot], builder.arith("addi", state[slot], lane_amount), *state[slot + 1 :]]

    def emit_finalize(self, exit_op: Op, entry: Block, state: State, *, may_restart: bool) -> None:
        """Write the warp's row to global memory before `exit_op`.

        A partition that `may_restart` has no records, and adds its summary to the row atomically.
        """
        builder = Builder(exit_op)
        row_locator = self._locate_row(builder, entry)
        for word, slot in self._hot_word_slots.items():
            state = self._add_in_lane(builder, state, word, state[slot])
        if may_restart:
            self._store_summary(builder, row_locator.emit_global_address(), state, intrinsics.atomic_add_word)
            return
        record_count = builder.arith("subi", row_locator.emit_capacity(), state[0])
        state = self._add_in_lane(builder, state, RECORD_COUNT_WORD, builder.cast("arith.extui", record_count, I64))
        self._store_summary(
            builder,
            row_locator.emit_global_address() if self.format.parallel else row_locator.emit_shared_address(),
            state,
            intrinsics.store_word,
        )
        if not self.format.parallel:
            self._copy_serially(builder, entry, self.module.get_warp_count(exit_op))
        elif self.format.in_shared:
            first_word = builder.arith("addi", self.threads.emit_lane_id(builder), self.format.summary_words)
            self._copy_row(builder, row_locator, first_word, record_count, self.threads.warp_size)

    def _locate_row(self, builder: Builder, entry: Block, warp: Value | None = None) -> _RowLocator:
        return _RowLocator(
            self.threads, self.format, builder, self._parameters[entry], warp or self.threads.emit_warp_id(builder)
        )

    def _store_summary(
        self, builder: Builder, row_address: Value, state: State, emit_write: Callable[[Builder, Value, Value], None]
    ) -> None:
        for register, value in enumerate(state[self._first_distributed_slot :]):
            word = builder.arith("addi", self.threads.emit_lane_id(builder), register * self.threads.warp_size)
            guarded = builder.emit_if(builder.compare("ult", word, self.format.summary_words))
            emit_write(guarded, _add_offset(guarded, row_address, guarded.arith("muli", word, WORD_BYTES)), value)

    def _copy_row(
        self, builder: Builder, row_locator: _RowLocator, first_word: Value, record_count: Value, step: int
    ) -> None:
        """Copy every `step`-th used word of a row, from `first_word` on, from shared to global memory."""
        source, target = row_locator.emit_shared_address(), row_locator.emit_global_address()
        body, word = builder.emit_for(first_word, builder.arith("addi", record_count, self.format.summary_words), step)
        offset = body.arith("muli", word, WORD_BYTES)
        intrinsics.store_word(
            body, _add_offset(body, target, offset), intrinsics.load_word(body, _add_offset(body, source, offset))
        )

    def _copy_serially(self, builder: Builder, entry: Block, warp_count: int) -> None:
        """Emit a barrier, after which the partition's first thread copies the rows of all `warp_count` warps."""
        name, properties = get_barrier_op()
        builder.emit_op(name, **properties)
        leader = builder.emit_if(builder.compare("eq", self.threads.emit_partition_thread_id(builder, warp_count), 0))
        first_warp = self.threads.emit_warp_id(leader)
        body, warp = leader.emit_for(first_warp, leader.arith("addi", first_warp, warp_count), 1)
        row_locator = self._locate_row(body, entry, warp)
        record_count = body.cast("arith.trunci", intrinsics.load_word(body, row_locator.emit_shared_address()), I32)
        self._copy_row(body, row_locator, body.constant(0, I32), record_count, 1)


class _RowLocator:
    """Emits the addresses, size and capacity of one warp's row."""

    def __init__(
        self,
        threads: ThreadIntrinsics,
        format: BufferFormat,
        builder: Builder,
        parameters: dict[str, Value],
        warp: Value,
    ) -> None:
        self._threads, self._format, self._builder, self._parameters, self._warp = (
            threads,
            format,
            builder,
            parameters,
            warp,
        )

    def _extend_to_i64(self, value: Value) -> Value:
        return self._builder.cast("arith.extui", value, I64)

    def emit_row_bytes(self) -> Value:
        builder, format = self._builder, self._format
        if not format.has_records:
            return builder.constant(format.summary_words * WORD_BYTES, I32)
        return builder.arith(
            "muli", builder.arith("addi", self._parameters["capacity"], format.summary_words), WORD_BYTES
        )

    def _zero_unless_sampled(self, value: Value) -> Value:
        builder = self._builder
        if not self._format.skips_warps:
            return value
        sampled_bit = builder.arith("andi", builder.arith("shrui", self._parameters["warp_mask"], self._warp), 1)
        return builder.select(builder.compare("eq", sampled_bit, 1), value, 0)

    def emit_capacity(self) -> Value:
        return (
            self._zero_unless_sampled(self._parameters["capacity"])
            if self._format.has_records
            else self._builder.constant(0, I32)
        )

    def emit_global_address(self) -> Value:
        builder, row_index = self._builder, self._threads.emit_linear_program_id(self._builder)
        if self._format.skips_programs:
            row_index = builder.arith("divui", row_index, self._parameters["every_program"])
        row_index = builder.arith("muli", row_index, self._threads.cta_count)
        row_index = builder.arith("addi", row_index, self._threads.emit_cluster_rank(builder))
        row_index = builder.arith("addi", builder.arith("muli", row_index, self._parameters["warps"]), self._warp)
        row_index = self._zero_unless_sampled(builder.arith("addi", row_index, 1))
        offset = builder.arith("muli", self._extend_to_i64(row_index), self._extend_to_i64(self.emit_row_bytes()))
        return builder.arith("addi", self._parameters["address"], offset)

    def emit_shared_address(self) -> Value:
        builder = self._builder
        start = builder.arith("addi", self._threads.emit_shared_base(builder), self._parameters["shared_offset"])
        return builder.arith("addi", start, builder.arith("muli", self._warp, self.emit_row_bytes()))


def _add_offset(builder: Builder, address: Value, offset: Value) -> Value:
    return builder.arith("addi", address, builder.cast("arith.extui", offset, address.type))
