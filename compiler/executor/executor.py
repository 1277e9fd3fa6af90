"""Runs a compiled kernel's TTGIR on the CPU."""

import functools
import itertools
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tritonkit.compiler.compat.arguments import get_argument_address, get_base_tensor
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Grid, Launch
from tritonkit.compiler.errors import KernelFailed, TritonkitError, UnsupportedKernel, describe_error
from tritonkit.compiler.executor.batch.interpreter import BatchInterpreter
from tritonkit.compiler.executor.batch.state import Batch, BatchAborted, BatchMachine, BatchObserver
from tritonkit.compiler.executor.contraction import get_contracted_module
from tritonkit.compiler.executor.im2col import PixelBox
from tritonkit.compiler.executor.machine import Machine, Observer, Program
from tritonkit.compiler.executor.memory import Memory, UnmappedAccess, find_live_storages
from tritonkit.compiler.executor.ops.tiles import TensorMap
from tritonkit.compiler.executor.scheduler import Coroutine, Wait, interleave_coroutines
from tritonkit.compiler.executor.translation import translate_module
from tritonkit.compiler.executor.values import to_dtype, to_scalar
from tritonkit.compiler.ir.nodes import Module
from tritonkit.compiler.ir.types import Kind, Type
from tritonkit.compiler.runtime.occupancy import get_resident_limit, get_target

PROGRESS_DELAY_SECONDS = 2.0  # The delay before the progress line appears.
BATCH_ELEMENT_COUNT = 1 << 17  # In the largest tensor of a batch, so that temporaries stay in the CPU's cache.
_IDLE_BATCH_FACTOR = 16
_ERASE_LINE = "\x1b[K"


class Deadlock(KernelFailed):
    """Every resident program is blocked in one of `waits`, and `unstarted_count` more programs cannot start."""

    def __init__(self, kernel_name: str, waits: list[Wait]) -> None:
        super().__init__(f"{kernel_name} can never finish: every unfinished program waits for another")
        self.waits, self.unstarted_count = waits, 0


_translate_cached = cache_per_kernel(translate_module)


def _convert_descriptor(descriptor: Any, is_im2col: bool) -> TensorMap:
    tensor_map = TensorMap(
        descriptor.base.data_ptr(), descriptor.shape, descriptor.strides, descriptor.padding == "nan"
    )
    return tensor_map._replace(pixel_box=PixelBox.from_descriptor(descriptor)) if is_im2col else tensor_map


def _build_converter(type: Type) -> Callable[[Any], Any]:
    if "tensordesc" in type.text:
        return functools.partial(_convert_descriptor, is_im2col="im2col" in type.text)
    if type.kind is Kind.OTHER:
        raise UnsupportedKernel(f"the CPU executor does not support the type {type}")
    dtype = to_dtype(type)
    if type.kind is Kind.POINTER:
        return lambda argument: to_scalar(get_argument_address(argument), dtype)
    return functools.partial(to_scalar, dtype=dtype)


@cache_per_kernel
def _list_converters(module: Module) -> list[Callable[[Any], Any]]:
    return [_build_converter(arg.type) for arg in module.kernel.get_body().args]


def convert_arguments(module: Module, arguments: Sequence[Any]) -> list[Any]:
    """Convert the flattened launch `arguments` to executor values of the kernel's parameter types."""
    with np.errstate(all="ignore"), torch._C.DisableTorchFunction():
        return [convert(argument) for argument, convert in zip(arguments, _list_converters(module), strict=True)]


def create_memory(arguments: Sequence[Any], *, include_live_tensors: bool, is_private: bool = False) -> Memory:
    """Map the storages of `arguments` and, with `include_live_tensors`, those of all other live tensors."""
    with torch._C.DisableTorchFunction():
        storages = [tensor.untyped_storage() for tensor in map(get_base_tensor, arguments) if tensor is not None]
    return Memory(storages + find_live_storages() if include_live_tensors else storages, is_private=is_private)


def iter_program_ids(grid: Grid) -> Iterator[Grid]:
    """Yield the program ids of `grid`, with x varying fastest."""
    return ((x, y, z) for z, y in itertools.product(range(grid[2]), range(grid[1])) for x in range(grid[0]))


def run_programs(
    kernel_name: str,
    machine: Machine,
    programs: Iterable[Coroutine],
    can_start_program: Callable[[int], bool] = lambda _: True,
) -> None:
    """Run `programs` to completion, or raise `Deadlock`. `can_start_program` receives the resident program count."""
    with np.errstate(all="ignore"):
        for waits in interleave_coroutines(machine, programs, can_start_program):
            if waits:
                raise Deadlock(kernel_name, waits)


def _show_progress[Item](launch: Launch, items: Iterable[tuple[int, Item]]) -> Generator[tuple[int, Item], None, None]:
    """Yield `items`, each of which starts with a program's index. On a terminal, show the progress of a slow launch."""
    next_update_time, is_shown = time.monotonic() + PROGRESS_DELAY_SECONDS, False
    try:
        for index, item in items:
            if time.monotonic() >= next_update_time and sys.stderr and sys.stderr.isatty():
                line = f"tritonkit: {launch.kernel.name}: program {index:,} of {launch.program_count:,}"
                print(line, end="\r", file=sys.stderr, flush=True)
                next_update_time, is_shown = time.monotonic() + PROGRESS_DELAY_SECONDS / 8, True
            yield index, item
    finally:
        if is_shown:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)


@cache_per_kernel
def _create_batch_interpreter(module: Module) -> BatchInterpreter | None:
    try:
        return BatchInterpreter(module)
    except (BatchAborted, UnsupportedKernel):
        return None


def _split_into_batches(machine: BatchMachine, program_count: int, batch_size: int) -> Iterator[tuple[int, int]]:
    """Yield the first and the end index of each batch, after the previous one has run.

    A batch is larger if the previous one accessed no memory, like the surplus programs of a persistent kernel.
    """
    start, factor = 0, 1
    while start < program_count:
        access_count, stop = machine.access_count, min(start + factor * batch_size, program_count)
        yield start, stop
        start, factor = stop, _IDLE_BATCH_FACTOR if machine.access_count == access_count else 1


def execute_batched(
    launch: Launch,
    arguments: Sequence[Any],
    memory: Memory,
    observer: BatchObserver | None = None,
    edited_module: Module | None = None,
) -> bool:
    """Try to run the programs of `launch` in lockstep. If that fails, leave `memory` unchanged and return False.

    Programs that do not race compute the same in any order. For any other launch, use `execute_launch`.
    """
    module = edited_module or launch.kernel.module
    if not (interpreter := _create_batch_interpreter(module)):
        return False
    machine = BatchMachine(launch.grid, memory, observer, convert_arguments(module, arguments))
    batch_size = max(BATCH_ELEMENT_COUNT // interpreter.max_element_count, 1)
    batches = _show_progress(launch, _split_into_batches(machine, launch.program_count, batch_size))
    launch.has_started = True
    try:
        with np.errstate(all="ignore"):
            for start, stop in batches:
                interpreter.run_kernel(Batch(machine, np.arange(start, stop), stop - start))
    except Exception:  # The serial run reports the error, if it is the kernel's.
        machine.undo_log.restore_memory()
        return False
    finally:
        batches.close()
    memory.write_back()
    return True


def execute_launch(
    launch: Launch,
    arguments: Sequence[Any],
    memory: Memory,
    observer: Observer | None = None,
    edited_module: Module | None = None,
) -> None:
    """Run `launch` on `memory`, and write the results back. `edited_module` replaces the kernel's own module."""
    module = edited_module or launch.kernel.module
    function, values = _translate_cached(module), convert_arguments(module, arguments)
    machine, kernel, indexed_ids = (
        Machine(launch.grid, memory, observer, values),
        launch.kernel,
        _show_progress(launch, enumerate(iter_program_ids(launch.grid))),
    )
    min_resident_count = get_target(kernel).sm_count // kernel.compiled.metadata.num_ctas

    def can_start_program(resident_count: int) -> bool:
        return resident_count < min_resident_count or resident_count < get_resident_limit(kernel)

    launch.has_started = True
    try:
        programs = (function(Program(machine, index, program_id), *values) for index, program_id in indexed_ids)
        run_programs(kernel.name, machine, programs, can_start_program)
    except Deadlock as deadlock:
        deadlock.unstarted_count = launch.program_count - next(indexed_ids, (launch.program_count,))[0]
        raise
    except TritonkitError:
        raise
    except Exception as error:  # Memory is partly written, so the launch can be neither retried nor skipped.
        raise UnsupportedKernel(describe_error(error)) from error
    finally:
        indexed_ids.close()
        memory.write_back()


def execute_plain(launch: Launch, create_observer: Callable[[Memory], Observer] | None = None) -> None:
    """Run `launch` without checks. If its programs run one at a time, the result of `create_observer` observes them."""
    has_int_to_ptr = any(op.name == "tt.int_to_ptr" for op in launch.kernel.module.top.walk())
    arguments = launch.kernel.signature.flatten_arguments(launch.args)
    memory = create_memory(arguments, include_live_tensors=has_int_to_ptr)
    module = get_contracted_module(launch.kernel)
    if launch.program_count > 1 and execute_batched(launch, arguments, memory, edited_module=module):
        return
    try:
        execute_launch(launch, arguments, memory, create_observer(memory) if create_observer else None, module)
    except UnmappedAccess as error:
        line = error.op and launch.kernel.get_source_line(error.op, module)
        location = f" at {line.file}:{line.line}" if line else ""
        raise KernelFailed(f"in {launch.kernel.name}{location}, {error}: run `tritonkit check`") from None
