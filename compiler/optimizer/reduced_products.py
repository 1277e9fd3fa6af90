"""Keeps the rounding of a sum of products, such as `tl.sum(x * x)`, when layouts change.

The backend contracts such products into the reduction's first additions, unless a layout conversion separates them. So
the factors are converted instead, and multiplied in the plain kernel's layout. Each factor also passes through an
*element marker*: assembly without effect, which stays in register order. It identifies the element for `fma_operands`.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.layout import Layout
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.types import I32, Type
from tritonkit.compiler.optimizer.evaluation_order import convert_layout, remove_unused_conversions, skip_conversions
from tritonkit.compiler.optimizer.fma_contraction import emit_ptx_fence, is_amd_module
from tritonkit.compiler.optimizer.labels import get_label

ELEMENT_MARKER = "tritonkit.element"
_LOADS = ("tt.load", "amdg.buffer_load")
_ORDER_PRESERVING_OPS = re.compile(
    r"(arith|math)\.\w+|tt\.(splat|broadcast|expand_dims|make_range|extern_elementwise|precise_\w+|reduce)"
)

type RoundingPattern = tuple[bool, ...]
"""For each of a thread's registers, whether its product is rounded before it is added."""


class ReducedProduct(NamedTuple):
    labels: frozenset[int]  # Those of the product, the reduction and its combiner.
    layout: Layout  # That of the product.


def _find_consumer(reduction: Op) -> Op:
    """Return the first of the reshapes that lead to `reduction`, or else `reduction`."""
    producer = reduction.operands[0].producer
    return _find_consumer(producer) if producer and producer.name == "tt.reshape" else reduction


def _is_in_load_order(flow: Flow, product: Op) -> bool:
    """Return whether the order of a thread's loads is that of its elements of `product`.

    A conversion would permute them, and LLVM may reorder loads that it sinks into a branch.
    """

    def is_boundary(op: Op) -> bool:
        return op.name in _LOADS or not op.result.type.shape

    tensors = (value for value in flow.find_data_dependencies(product.operands, is_boundary) if value.type.shape)
    return all(
        (op := value.producer) is not None
        and (op.parent is product.parent if op.name in _LOADS else _ORDER_PRESERVING_OPS.fullmatch(op.name))
        for value in tensors
    )


def find_reduced_products(kernel: Kernel, plain: Module) -> Iterator[ReducedProduct]:
    """Yield the sums of f32 products in `plain`, the labeled TTGIR of `kernel`, whose elements can be identified."""
    flow = Flow(plain)
    for op in plain.top.walk():
        if op.name != "tt.reduce" or [each.name for each in op.get_body().ops[:-1]] != ["arith.addf"]:
            continue
        product, type = (value := _find_consumer(op).operands[0]).producer, value.type
        if product and product.name == "arith.mulf" and type.element.text == "f32" and _is_in_load_order(flow, product):
            labels = frozenset(filter(None, (get_label(plain, each) for each in (product, *op.walk()))))
            yield ReducedProduct(labels, kernel.compute_layouts(plain, [type])[type])


def _emit_marked_factor(consumer: Op, factor: Value, type: Type) -> Value:
    """Emit `factor` in the layout of `type`. An extended value is converted while it is narrow."""
    factor = skip_conversions(factor)
    source = factor.producer.operands[0] if factor.producer and factor.producer.name == "arith.extf" else factor
    converted = convert_layout(consumer, source, type.with_element(source.type.element))
    builder = Builder(consumer)
    if is_amd_module(consumer.module):
        text, constraints = f"; {ELEMENT_MARKER}", "=v,0"
    else:
        text, constraints = f"mov.b32 $0, $1; // {ELEMENT_MARKER}", "=f,f"
    return builder.inline_asm(text, constraints, [builder.cast("arith.extf", converted, type.element)], type)


def _emit_rounding(builder: Builder, product: Value, layout: Layout, pattern: RoundingPattern) -> Value:
    """Return `product` with a fence on each register that `pattern` rounds. LLVM folds the tests of the indices."""
    index_type, bases = product.type.with_element(I32), [basis for basis in layout.registers if any(basis)]
    get_indices = functools.cache(functools.partial(builder.emit_indices, index_type))
    register = builder.constant(0, index_type)
    for bit, basis in enumerate(bases):
        is_set = builder.compare("ne", builder.arith("andi", get_indices(basis.index(max(basis))), max(basis)), 0)
        register = builder.select(is_set, builder.arith("ori", register, 1 << bit), register)
    fenced = emit_ptx_fence(builder, product)
    for index in (index for index, is_rounded in enumerate(pattern) if is_rounded):
        product = builder.select(builder.compare("eq", register, index), fenced, product)
    return product


def restore_reduced_products(module: Module, patterns: Mapping[ReducedProduct, RoundingPattern]) -> None:
    """Compute the products of the reductions in `patterns` in their plain layouts, and round the same ones.

    On AMD GPUs, a fence would prevent packed instructions, and LLVM's own choice usually matches.
    """
    for op in [op for op in module.top.walk() if op.name == "tt.reduce"]:
        reduction = next((each for each in patterns if get_label(module, op) in each.labels), None)
        consumer = _find_consumer(op)
        type, product = consumer.operands[0].type, skip_conversions(consumer.operands[0]).producer
        if reduction and product and product.name == "arith.mulf":
            factors = {each: _emit_marked_factor(consumer, each, type) for each in dict.fromkeys(product.operands)}
            builder = Builder(consumer)
            copy = builder.emit_op(product.name, [factors[each] for each in product.operands], **product.properties)
            copy.location, value = product.location, copy.add_result(type)
            if not is_amd_module(module):
                value = _emit_rounding(builder, value, reduction.layout, patterns[reduction])
            consumer.operands[0] = value
    remove_unused_conversions(module)
