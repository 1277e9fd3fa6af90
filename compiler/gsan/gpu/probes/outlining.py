"""Outlines a kernel's probes into a few PTX functions.

ptxas takes time quadratic in the number of loops in a function, and each probe has several. Probes that differ only in
their operands, kernel parameters and site constants share one function.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.ir.syntax import quote

_RESULT = re.compile(r"mov\.b32 (\$\d+), (\w+);")
_PARAMETER = re.compile(r"ld\.param\.u64 (\w+), (\[\w+\]);")
_INPUT = re.compile(r"\$(?P<operand>\d+)|\d+/\*b(?P<bits>\d+)\*/|\[\w+_param_\d+\]")


def format_site_constant(value: int, bit_width: int) -> str:
    """Format an immediate that differs between sites, with a marker that makes it an argument when outlined."""
    return f"{value}/*b{bit_width}*/"


def _convert_to_call(probe: Op, function_names: dict[tuple[str, str, str], str]) -> str:
    """Return PTX that calls a function equivalent to `probe`.

    `function_names` is keyed by result declaration, parameter list and body. The function is added if it is new.
    """
    text = probe.get_string("asm_string")
    constraints = probe.get_string("constraints").split(",")
    input_widths: dict[str, int] = {}  # In bits.

    def replace_input(match: re.Match[str]) -> str:
        is_32_bit = constraints[int(match["operand"])] == "r" if match["operand"] else match["bits"] == "32"
        input_widths.setdefault(match[0], 32 if is_32_bit else 64)
        return f"input{list(input_widths).index(match[0])}"

    results = dict(_RESULT.findall(text))
    offsets = {source: 4 * n for n, source in enumerate(dict.fromkeys(results.values()))}
    body = _INPUT.sub(replace_input, _PARAMETER.sub(r"mov.b64 \1, \2;", _RESULT.sub("", text.removesuffix("}"))))
    body += " ".join(f"st.param.b32 [results + {offset}], {source};" for source, offset in offsets.items())
    result_declaration = f".param .b32 results[{len(offsets)}]"
    parameters = ", ".join(f".reg .b{bits} input{n}" for n, bits in enumerate(input_widths.values()))
    name = function_names.setdefault((result_declaration, parameters, body), f"tritonkit_probe_{len(function_names)}")
    registers = {input: f"argument{n}" for n, input in enumerate(input_widths) if input.startswith("[")}
    arguments = ", ".join(registers.get(input, input) for input in input_widths)
    lines = [
        text.partition("\n")[0],
        *(f".reg .b64 {register}; ld.param.u64 {register}, {source};" for source, register in registers.items()),
        f"{result_declaration}; call (results), {name}, ({arguments});",
        *(f"ld.param.b32 {result}, [results + {offsets[source]}];" for result, source in results.items()),
    ]
    return "\n".join([*lines, "}"])


def outline_probes(module: Module, probes: Iterable[Op]) -> None:
    """Replace each of `probes` with a call, and define the called functions in `module`."""
    function_names: dict[tuple[str, str, str], str] = {}
    for probe in probes:
        probe.properties["asm_string"] = quote(_convert_to_call(probe, function_names))
    definitions = (
        f".func ({result}) {name}({parameters})\n{body}\nret;\n}}"
        for (result, parameters, body), name in function_names.items()
    )
    module.top.attributes["llvm.module_asm"] = f"[{', '.join(map(quote, definitions))}]"
