"""Contracts 16-bit multiplications and additions into FMAs, as LLVM does for NVIDIA targets.

Rounding a product to 16 bits can change a result by more than a test's tolerance. Wider types are not contracted,
because they would lose little accuracy and NumPy has no fast FMA.
"""

from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.disassembly import is_amd
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Module, Op


def _find_contractions(kernel: Kernel, module: Module) -> list[tuple[Op, Op]]:
    """Return each addition or subtraction of `module` that is contracted, with the multiplication in its block."""
    if is_amd(kernel.compiled) or not kernel.options["enable_fp_fusion"]:
        return []
    products: dict[Op, Op] = {}
    for op in module.top.walk():
        if op.name in ("arith.addf", "arith.subf") and op.result.type.element.bits == 16:
            for producer in (operand.producer for operand in op.operands):
                if producer and producer.name == "arith.mulf" and producer.parent is op.parent:
                    products[op] = producer
    return list(products.items())


@cache_per_kernel
def has_contractions(kernel: Kernel) -> bool:
    return bool(_find_contractions(kernel, kernel.module))


def contract_products(kernel: Kernel, module: Module) -> Module:
    """Turn the contracted additions of `module`, a copy of the module of `kernel`, into `math.fma`, and return it."""
    for op, product in _find_contractions(kernel, module):
        is_product_second = op.operands[1] is product.result
        op.operands = [*product.operands, op.operands[not is_product_second]]
        if op.name == "arith.subf":
            index = 0 if is_product_second else 2
            op.operands[index] = Builder(op).emit_value("arith.negf", [op.operands[index]], op.result.type)
        op.name = "math.fma"
    return module


@cache_per_kernel
def get_contracted_module(kernel: Kernel) -> Module:
    return contract_products(kernel, kernel.read_module()) if has_contractions(kernel) else kernel.module
