"""Finds which of a thread's products the backend rounded, and which it contracted, in a reduction that adds them.

`a0 * b0 + a1 * b1` may become `fma(a0, b0, a1 * b1)` or `fma(a1, b1, a0 * b0)`. Both have the same instructions but
round differently, and LLVM's vectorizer may commute the sum. So each product is traced to its *sources*: the loads and
element markers that it depends on, which are in the order of a thread's elements.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tritonkit.compiler.analysis.dataflow import find_reachable
from tritonkit.compiler.compat.disassembly import is_amd
from tritonkit.compiler.optimizer.labels import LABEL_FILE_PATTERN
from tritonkit.compiler.optimizer.reduced_products import ELEMENT_MARKER, ReducedProduct, RoundingPattern
from tritonkit.compiler.optimizer.rounding import Arithmetic, Profile

_PTX_STATEMENT = re.compile(r"\s*(?:@!?%\w+ )?([a-z][\w.:]+)\s+(\{.*?\}|%[\w|%]+),(.*)")
_PTX_REGISTER = re.compile(r"%\w+")
_LLVM_STATEMENT = re.compile(r"  (%[\w.]+) = (?:tail )?(\w+) (.*?)(?:, !dbg (!\d+).*)?")
_LLVM_VALUE = re.compile(r"%[\w.]+")
_LLVM_LANE_COUNT = re.compile(r"<(\d+) x ")

type _Node = str | tuple[str, int]
"""A PTX register, or an LLVM value and one of its lanes."""


class _UnknownContractionError(Exception):
    pass


@dataclass
class _Dataflow:
    """The inputs of each node, and for each source its index in the listing."""

    inputs: dict[_Node, list[_Node]] = field(default_factory=lambda: defaultdict(list))
    source_indices: dict[_Node, int] = field(default_factory=dict)

    def add_sources(self, nodes: Iterable[_Node]) -> None:
        self.source_indices |= zip(nodes, itertools.count(len(self.source_indices)))

    def find_sources(self, nodes: Iterable[_Node]) -> set[int]:
        reachable = find_reachable(nodes, lambda node: () if node in self.source_indices else self.inputs[node])
        return {self.source_indices[node] for node in reachable if node in self.source_indices}


class _Product(NamedTuple):
    sources: set[int]
    is_rounded: bool


class _PtxStatement(NamedTuple):
    name: str
    results: list[str]
    operands: list[str]
    label: int
    text: str


def _parse_ptx(ptx: str) -> Iterator[_PtxStatement]:
    label_files, label = re.findall(rf'\.file\s+(\d+) "[^"]*{LABEL_FILE_PATTERN}"', ptx), 0
    for line in ptx.split("\n"):
        if location := re.match(r"\s*\.loc\s+(\d+) (\d+)", line):
            label = int(location[2]) if location[1] in label_files else 0
        elif match := _PTX_STATEMENT.match(line):
            yield _PtxStatement(match[1], _PTX_REGISTER.findall(match[2]), _PTX_REGISTER.findall(match[3]), label, line)


def _find_ptx_products(ptx: str, labels: frozenset[int]) -> Iterator[_Product]:
    """Yield the products that the additions with `labels` consume. Raise if ptxas could contract another one."""
    statements, dataflow = list(_parse_ptx(ptx)), _Dataflow()
    definitions = {result: statement for statement in statements for result in statement.results}
    for name, results, operands, _, text in statements:
        is_unpacking = name.startswith("mov") and len(results) > 1 and operands
        packing = definitions.get(operands[0]) if is_unpacking else None
        if name.startswith("ld.global") or ELEMENT_MARKER in text:
            dataflow.add_sources(results)
        elif packing and packing.name == name and len(packing.operands) == len(results):
            for result, operand in zip(results, packing.operands, strict=True):
                dataflow.inputs[result].append(operand)
        elif not name.startswith(("ld", "shfl")):
            for result in results:
                dataflow.inputs[result] += operands
    for name, _, operands, label, _ in statements:
        if label not in labels or not re.fullmatch(r"(add|fma)(\.\w+)*\.f32", name):
            continue
        is_fma = name.startswith("fma")
        if is_fma:
            yield _Product(dataflow.find_sources(operands[:-1]), is_rounded=False)
        for addend in operands[-1:] if is_fma else operands:
            if (definition := definitions.get(addend)) and definition.name.startswith("mul"):
                if not is_fma and ".rn" not in definition.name:
                    raise _UnknownContractionError
                yield _Product(dataflow.find_sources([addend]), is_rounded=True)


def _compute_lane_inputs(name: str, text: str, operands: list[list[_Node]]) -> list[list[_Node]]:
    """Return the inputs of each lane of the LLVM instruction `name`, given the lanes of its `operands`."""
    lane_counts = list(map(int, _LLVM_LANE_COUNT.findall(text.rpartition(" to ")[2]))) or [1]
    lane = int(match[1]) if (match := re.search(r", i\d+ (\d+)$", text)) else None
    all_lanes = [node for operand in operands for node in operand]
    has_variable_vector = re.match(r"<[^>]*> %", text)
    if name == "extractelement":
        return [all_lanes if lane is None else all_lanes[lane : lane + 1]]
    if name == "insertelement" and lane is not None:
        vector = operands.pop(0) if has_variable_vector else []
        scalar = operands[0] if operands else []
        return [scalar if index == lane else vector[index : index + 1] for index in range(lane_counts[0])]
    if name == "shufflevector":
        indices = re.findall(r"i32 (\w+)", text[text.rindex("x i32> ") :]) if has_variable_vector else []
        lanes = [all_lanes[int(each) : int(each) + 1] if each.isdecimal() else [] for each in indices]
        return lanes or [all_lanes] * lane_counts[-1]
    return [
        [node for each in operands for node in (each[index : index + 1] if len(each) == lane_counts[0] else each)]
        for index in range(lane_counts[0])
    ]


def _find_llvm_products(llvm_ir: str, labels: frozenset[int]) -> Iterator[_Product]:
    """Yield the products that the additions with `labels` use directly. LLVM contracts the first of an addition's."""
    label_by_location = {key: int(line) for key, line in re.findall(r"(!\d+) = .*?DILocation\(line: (\d+)", llvm_ir)}
    use_counts = Counter(_LLVM_VALUE.findall(llvm_ir))  # Including the definition.
    dataflow, lanes, products = _Dataflow(), dict[str, list[_Node]](), set[str]()
    for statement in filter(None, map(_LLVM_STATEMENT.fullmatch, llvm_ir.split("\n"))):
        result, name, text, location = statement.groups()
        operands = _LLVM_VALUE.findall(text)
        inputs = _compute_lane_inputs(name, text, [lanes.get(operand, [operand]) for operand in operands])
        lanes[result] = [(result, index) for index in range(len(inputs))]
        if ELEMENT_MARKER in text or (name == "call" and ".buffer.load." in text):
            dataflow.add_sources(lanes[result])
        else:
            dataflow.inputs |= zip(lanes[result], inputs, strict=True)
        if name == "fmul" and use_counts[result] == 2:  # With more uses, LLVM would prefer the other product.
            products.add(result)
        elif name == "fadd" and label_by_location.get(location) in labels:
            for index, product in enumerate(operand for operand in operands if operand in products):
                yield from (_Product(dataflow.find_sources([node]), is_rounded=index > 0) for node in lanes[product])


def _sort_by_element(products: list[_Product]) -> list[_Product]:
    """Return `products` in the order of their elements. Raise unless all of their own sources agree on that order."""
    common_sources = set.intersection(*(product.sources for product in products))

    def get_key(product: _Product) -> list[int]:
        return sorted(product.sources - common_sources)

    products = sorted(products, key=get_key)
    for first, second in itertools.pairwise(map(get_key, products)):
        if not first or len(first) != len(second) or any(map(int.__ge__, first, second)):
            raise _UnknownContractionError
    return products


def find_rounding_pattern(compiled: Any, profile: Profile, reduction: ReducedProduct) -> RoundingPattern | None:
    """Return which products `reduction` rounds in the labeled kernel `compiled`, or None if that is unknown.

    `profile` is that of `compiled`. Copies of the reduction, as in an unrolled loop, must agree.
    """
    find_products, language = (_find_llvm_products, "llir") if is_amd(compiled) else (_find_ptx_products, "ptx")
    try:
        products = list(find_products(compiled.asm[language], reduction.labels))
        flags = [product.is_rounded for product in _sort_by_element(products)] if products else []
    except _UnknownContractionError:
        return None
    # LLVM IR has no FMA yet, so the machine code must confirm each one.
    if is_amd(compiled) and sum(profile[label][Arithmetic.FMA] for label in reduction.labels) != flags.count(False):
        return None
    patterns = set(itertools.batched(flags, reduction.layout.elements_per_thread))
    is_complete = len(patterns) == 1 and len(flags) >= reduction.layout.elements_per_thread
    return patterns.pop() if is_complete and not all(flags) else None
