"""Binds the tensors of `tt.elementwise_inline_asm` to the numbered operands of its text, as Triton lowers it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tritonkit.compiler.executor.ptx.registers import Registers, create_registers, from_words
from tritonkit.compiler.executor.registry import make_unsupported_error
from tritonkit.compiler.executor.values import Array, broadcast_value, to_bits, to_dtype
from tritonkit.compiler.ir.nodes import Op, Value


class Binding:
    """Maps the results and then the operands of an op to the registers `$0`, `$1` and so on.

    Each lane holds `pack` elements of each value. Elements narrower than 32 bits are packed into one register.
    """

    def __init__(self, op: Op) -> None:
        self.pack, self.shape = op.get_integer("packed_element"), op.results[0].type.shape
        self._dtypes = [to_dtype(result.type) for result in op.results]
        constraints = [item for item in op.get_string("constraints").split(",") if item and not item.startswith("~")]
        names = (f"${index}" for index in itertools.count())
        self._outputs, self._inputs = (
            [self._assign_registers(names, value) for value in values] for values in (op.results, op.operands)
        )
        if len(constraints) != sum(map(len, self._outputs + self._inputs)):
            raise make_unsupported_error(
                f"inline assembly whose operands do not match the constraints {','.join(constraints)!r}"
            )
        self._tied_operands = {f"${index}": f"${item}" for index, item in enumerate(constraints) if item.isdigit()}
        if self.pack > 1 and any(value.type.element.bits == 1 for value in (*op.results, *op.operands)):
            raise make_unsupported_error("inline assembly that packs booleans")

    def _assign_registers(self, names: Iterator[str], value: Value) -> list[str]:
        elements_per_register = min(max(4 // value.type.element.itemsize, 1), self.pack)
        return list(itertools.islice(names, self.pack // elements_per_register))

    def load_operands(self, values: Sequence[Any], indices: Array) -> Registers:
        """Return registers that hold `values`. Each row of `indices` has the flat element indices of one lane."""
        registers = create_registers(len(indices))
        for names, value in zip(self._inputs, values, strict=True):
            elements = to_bits(np.asarray(broadcast_value(value, self.shape)).reshape(-1)[indices])
            words = elements.view(f"u{elements.itemsize * self.pack // len(names)}").astype(np.uint64)
            registers.update(zip(names, words.T, strict=True))
        for input_name, output_name in self._tied_operands.items():
            registers[output_name] = registers[input_name]
        return registers

    def store_results(self, registers: Registers, indices: Array) -> Any:
        """Return the op's result, or a tuple of results. If lanes share an element, the lowest lane's value is used."""
        results = []
        for names, dtype in zip(self._outputs, self._dtypes, strict=True):
            words = np.stack([registers[name] for name in names], 1)
            register_dtype = (
                dtype if len(names) == self.pack else np.dtype(f"u{dtype.itemsize * self.pack // len(names)}")
            )
            result = np.empty(self.shape, dtype)
            result.reshape(-1)[indices[::-1].flatten()] = from_words(words, register_dtype).view(dtype)[::-1].flatten()
            results.append(result[()])
        return results[0] if len(results) == 1 else tuple(results)
