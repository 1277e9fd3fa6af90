"""Runs the uninstrumented code in the programs that are not sampled, so that they have no probe overhead."""

from tritonkit.compiler.ir.builder import Builder, replace_uses
from tritonkit.compiler.ir.nodes import Block, Module, Op, Value
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.syntax import quote
from tritonkit.compiler.transforms.intrinsics import ThreadIntrinsics


def add_plain_path(module: Module, plain: Module, period: Value) -> None:
    """Move `plain`, an uninstrumented copy, into `module`. Programs whose id is not a multiple of `period` run it."""
    kernel, plain_kernel = module.kernel, plain.kernel
    entry, instrumented_body, plain_body = Block(kernel), kernel.get_body(), plain_kernel.get_body()
    entry.args, instrumented_body.args = instrumented_body.args, []
    for arg in entry.args:
        arg.owner = entry
    for plain_arg, arg in zip(plain_body.args, entry.args, strict=False):
        replace_uses(plain_kernel, plain_arg, arg)
    plain_body.args = []

    for call in (op for op in plain.top.walk() if op.has_trait(Trait.CALL)):
        call.properties["callee"] = "@" + quote(plain.get_callee(call).get_string("sym_name") + ".plain")
    for name, function in plain.functions.items():
        if function is not plain_kernel:
            function.properties["sym_name"], function.parent = quote(name + ".plain"), module.top.get_body()
            module.top.get_body().ops.append(function)
    for block in plain_kernel.regions[0]:
        block.parent = kernel
    # ptxas optimizes the first of two copies better, and most programs run the plain one.
    kernel.regions[0] = [entry, *plain_kernel.regions[0], *kernel.regions[0]]

    entry.ops.append(
        Op("cf.cond_br", successors=[plain_body, instrumented_body], location=kernel.location, parent=entry)
    )
    builder = Builder(entry.ops[0])
    is_skipped = builder.compare(
        "ne", builder.arith("remui", ThreadIntrinsics(module).emit_linear_program_id(builder), period), 0
    )
    entry.ops[-1].set_segments([[is_skipped], [], []])
