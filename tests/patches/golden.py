"""Compares IR with a golden file. Pass `--update-goldens` to rewrite the file instead."""

import os
import re
import textwrap
from pathlib import Path

import triton

from tritonkit.compiler.compat import mlir
from tritonkit.compiler.ir.printer import to_text
from tritonkit.compiler.ir.syntax import quote
from tritonkit.tests.support.data import ROOT, get_data_path

_GOLDEN_DIRECTORY = "tests/patches/goldens"


def format_golden_ir(module, target):
    """Return `module` as Triton prints it, without locations.

    Each probe's assembly is replaced in `module` by its title, and appended to the result as a comment.
    """
    probe_texts = {}
    for op in module.top.walk():
        if title := re.match(r"\{ // (.*)\n", op.get_string("asm_string")):
            probe_texts[op.get_string("asm_string")] = None
            op.properties |= {"asm_string": quote(title[1]), "constraints": '""'}
    return mlir.to_custom_form(to_text(module), target, locations=False) + "".join(
        "\n" + textwrap.indent(text, "// ") + "\n" for text in probe_texts
    )


def assert_golden(request, name, text):
    relative_path = f"{_GOLDEN_DIRECTORY}/{name}.{'.'.join(triton.__version__.split('.')[:2])}.ttgir"
    if request.config.getoption("--update-goldens"):
        Path(os.environ.get("BUILD_WORKSPACE_DIRECTORY", ROOT), relative_path).write_text(text)
    else:
        assert text == get_data_path(relative_path).read_text()
