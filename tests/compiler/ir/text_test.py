"""Parsing and printing of generic form. `tests/support/backends.py` also round-trips the kernels of other tests."""

import random

import pytest

from tritonkit.compiler.errors import MalformedIR
from tritonkit.compiler.ir.builder import Builder, replace_uses
from tritonkit.compiler.ir.layout import Layout
from tritonkit.compiler.ir.locations import get_source_lines
from tritonkit.compiler.ir.nodes import Block, Module, Op
from tritonkit.compiler.ir.parser import parse_module
from tritonkit.compiler.ir.printer import to_text
from tritonkit.compiler.ir.syntax import quote, split_top_level, unquote
from tritonkit.compiler.ir.types import Kind, parse_type

TEXT = r"""#inner = loc("/caf\C3\A9 (1), x.py":3:4)
#call = loc(callsite("name"(#inner) at "/outer.py":9:1))
"builtin.module"() ({
^bb0:
  "tt.func"() <{function_type = (i1) -> (), sym_name = "f", sym_visibility = "public"}> ({
  ^bb1(%0: i1 loc("flag"(#inner))):
    "cf.br"()[^bb2] : () -> () loc(unknown)
  ^bb3:
    "test.use"(%1, %2) {"odd-key" = "}) : (, \22", unit} : (f32, i32) -> () loc(#call)
    "tt.return"() : () -> () loc(unknown)
  ^bb2:
    %1, %2 = "test.pair"() <{value = dense<0xFF800000> : tensor<4xf32>}> ({
    }, {
    }) : () -> (f32, i32) loc(unknown)
    "cf.br"()[^bb3] : () -> () loc(unknown)
  }) : () -> () loc(unknown)
}) : () -> () loc(unknown)
"""


def find_op(module, name):
    return next(op for op in module.top.walk() if op.name == name)


def test_parse_and_print_round_trip():
    assert to_text(parse_module(TEXT)) == TEXT


def test_a_use_may_precede_its_definition():
    module = parse_module(TEXT)
    assert find_op(module, "test.use").operands == find_op(module, "test.pair").results


def test_source_lines_are_innermost_first():
    module = parse_module(TEXT)
    assert get_source_lines(module, find_op(module, "test.use").location) == [("/café (1), x.py", 3), ("/outer.py", 9)]


def test_inserted_op_replaces_uses():
    module = parse_module(TEXT)
    pair = find_op(module, "test.pair")
    replace_uses(module.top, pair.results[1], Builder(pair, after=True).arith("addi", pair.results[1], 5))
    reparsed = parse_module(to_text(module))
    add_op = find_op(reparsed, "test.use").operands[1].producer
    assert (add_op.name, add_op.operands[0].producer.name) == ("arith.addi", "test.pair")
    assert add_op.operands[1].producer.get_integer("value") == 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("module {\n}", "line 1: not an op in generic form"),
        (TEXT.replace("(%1, %2) {", "(%1, %7) {"), "%7 is used but never defined"),
        (TEXT.rpartition("})")[0], "unexpected end of text"),
        ("", "unexpected end of text"),
    ],
)
def test_malformed_text_is_rejected(text, message):
    with pytest.raises(MalformedIR, match=message):
        parse_module(text)


def test_quoted_strings_round_trip_in_a_list():
    generator = random.Random(0)
    for _ in range(500):
        strings = ["".join(generator.choices('a0"\\\n,<>()é→ ', k=generator.randrange(9))) for _ in range(3)]
        assert [unquote(item) for item in split_top_level(", ".join(map(quote, strings)))] == strings


@pytest.mark.parametrize("text", ["!tt.tensordesc<tensor<8x64xbf16, #s>>", "!tt.tensordesc<8x64xbf16, #s>"])
def test_both_descriptor_type_syntaxes_parse(text):
    type = parse_type(text)
    assert (type.kind, type.shape, type.itemsize, type.encoding) == (Kind.DESCRIPTOR, (8, 64), 2, "#s")


def test_tensor_of_pointers():
    type = parse_type("tensor<4x!tt.ptr<f8E4M3FN>, #ttg.slice<{dim = 1, parent = #b}>>")
    assert (type.has_pointers, type.pointee.bits, type.itemsize) == (True, 8, 8)
    assert type.with_element(parse_type("i1")).text == "tensor<4xi1, #ttg.slice<{dim = 1, parent = #b}>>"


def test_layout_queries():
    layout = Layout(registers=((0, 1), (0, 2), (0, 0), (4, 0)), lanes=((0, 4), (0, 0), (1, 0)), warps=((2, 0), (0, 0)))
    assert (layout.elements_per_thread, layout.get_contiguous_registers(), layout.replica_bits) == (8, (1, 4), 0b10010)
    assert Layout(((1,), (2,)), ((6,),), ()).get_contiguous_registers() == (0, 2)


TYPES = ["i1", "f8E4M3FN", "!tt.ptr<f32>", "tensor<4x8x!tt.ptr<i8>, #ttg.slice<{dim = 1, parent = #b}>>"]
TYPES += ["!ttg.memdesc<2x64xf16, #s, #smem, mutable, 4x64>", "!ttg.async.token"]
ATTRIBUTES = ["", "dense<0xFF800000> : tensor<4xf32>", "array<i32: 1, 0>", "(i32, f32) -> (i1)", "[{a = [1]}, {}]"]


def generate_region(generator, owner, values_in_scope, depth):
    blocks = [Block(owner) for _ in range(generator.randint(1, 3))]
    for block in blocks:
        values = values_in_scope + [
            block.add_arg(parse_type(type), "#loc") for type in generator.sample(TYPES, generator.randint(0, 2))
        ]
        for _ in range(generator.randint(1, 4)):
            op = Op("some.op", generator.choices(values, k=generator.randint(0, 3) * bool(values)), parent=block)
            string_with_delimiters = quote(
                "".join(generator.choices('"\\,{}()<>[] =%^#:\né', k=6)) + generator.choice(["", " loc(", "({"])
            )
            op.properties, op.attributes = (
                {
                    f"{prefix}.{n}": text
                    for n, text in enumerate(
                        generator.sample([*ATTRIBUTES, string_with_delimiters], generator.randint(0, 3))
                    )
                }
                for prefix in "pa"
            )
            op.location = generator.choice(
                ["unknown", f"{string_with_delimiters}:1:2", f"callsite({string_with_delimiters}(#loc) at #loc1)"]
            )
            op.successors = generator.choices(blocks, k=generator.randint(0, 2))
            op.regions = [generate_region(generator, op, values, depth - 1) for _ in range(generator.randint(0, depth))]
            values = values + [
                op.add_result(parse_type(type)) for type in generator.sample(TYPES, generator.randint(0, 3))
            ]
            block.ops.append(op)
    return blocks


def summarize_structure(module):
    ops = list(module.top.walk())
    blocks = [block for op in ops for region in op.regions for block in region]
    values = [value for owner in (*(op.results for op in ops), *(block.args for block in blocks)) for value in owner]
    edges = [([values.index(v) for v in op.operands], [blocks.index(b) for b in op.successors]) for op in ops]
    return edges, [value.type for value in values], [(op.properties, op.attributes, op.location) for op in ops]


@pytest.mark.parametrize("seed", range(50))
def test_random_module_round_trips(seed):
    module = Module({"#loc": 'loc("a, b":1:2)'}, Op("builtin.module"))
    module.top.regions = [generate_region(random.Random(seed), module.top, [], 2)]
    reparsed = parse_module(to_text(module))
    assert (summarize_structure(reparsed), to_text(reparsed)) == (summarize_structure(module), to_text(module))
