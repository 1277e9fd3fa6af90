"""Queries of Triton's passes for buffer offsets, and for the proxy fences and cluster barriers that lowering adds."""

from collections.abc import Callable
from typing import Any

from triton._C.libtriton import amd, ir, nvidia, passes
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.compiler.compiler import make_backend

from tritonkit.compiler.compat import mlir
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.disassembly import is_amd
from tritonkit.compiler.compat.implicit_barriers import BarrierKind, find_implicit_barriers
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.builder import Builder, refresh_signature
from tritonkit.compiler.ir.nodes import Block, Module, Op
from tritonkit.compiler.ir.ops import Trait, WarpSpecializeOp
from tritonkit.compiler.ir.portable import WARP_PIPELINE_STAGE, normalize_amd_ops
from tritonkit.compiler.ir.printer import to_text

PROXY_FENCE_OP = "ttng.fence_async_shared"
CLUSTER_VISIBLE_ATTRIBUTE = "tritonkit.published"
"""Set on `ttng.init_barrier` if Triton synchronizes all blocks of the cluster after they initialize their mbarriers."""
_INDEX_ATTRIBUTE = "tritonkit.op"
_SCRATCH_OP_PREFIXES = (
    "tt.reduce",
    "tt.scan",
    "tt.histogram",
    "tt.gather",
    "tt.atomic_",
    "tt.call",
    "amdg.buffer_atomic",
)
OFFSET_ATTRIBUTE, SIZE_ATTRIBUTE = "allocation.offset", "allocation.size"
"""On an op other than an allocation, these attributes give the scratch shared memory that its lowering uses."""
_ALLOCATION_ATTRIBUTES = (OFFSET_ATTRIBUTE, SIZE_ATTRIBUTE, "tensor_memory_col_offset", "tensor_memory_row_offset")


def _add_cluster_barriers(kernel: Kernel, ops: list[Op]) -> None:
    """Make Triton's implicit cluster barriers explicit. `ops` lists all ops of the module in walk order."""
    barriers_by_op = {
        ops[index]: barriers
        for index, barriers in find_implicit_barriers(kernel).items()
        if "cluster" not in ops[index].name
    }
    for op, barriers in barriers_by_op.items():
        for kind, is_after in barriers:
            if kind is BarrierKind.CLUSTER and not op.has_trait(Trait.FUNCTION):
                Builder(op, after=is_after and not op.has_trait(Trait.RETURN)).emit_op("ttng.cluster_barrier")
    if any(kind is BarrierKind.MBARRIER_INIT for barriers in barriers_by_op.values() for kind, _ in barriers):
        for op in (op for op in ops if op.name == "ttng.init_barrier"):
            op.attributes[CLUSTER_VISIBLE_ATTRIBUTE] = ""


def add_allocation_passes(pass_manager: Any, arch: int, options: Any) -> None:
    """Add NVIDIA's passes from TTGIR up to the allocation of shared and tensor memory."""
    passes.ttgpuir.add_allocate_warp_groups(pass_manager, *[False] * (require_supported_version() >= (3, 8)))
    passes.convert.add_scf_to_cf(pass_manager)
    passes.gluon.add_inliner(pass_manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(pass_manager, arch, get_ptx_version_from_options(options, arch))
    nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(pass_manager)


def _add_nvidia_passes(pass_manager: Any, kernel: Kernel) -> None:
    target = kernel.compiled.metadata.target
    add_allocation_passes(pass_manager, target.arch, make_backend(target).parse_options(kernel.options))
    nvidia.passes.ttnvgpuir.add_proxy_fence_insertion(pass_manager, target.arch)


def _add_shared_allocation_pass(pass_manager: Any, kernel: Kernel) -> None:
    target = kernel.compiled.metadata.target
    if is_amd(kernel.compiled):
        amd.passes.ttgpuir.add_allocate_shared_memory(
            pass_manager, *[target.arch] * (require_supported_version() >= (3, 8))
        )
    else:
        version = get_ptx_version_from_options(make_backend(target).parse_options(kernel.options), target.arch)
        nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(pass_manager, target.arch, version)


def _run_passes(ttgir: str, kernel: Kernel, add_passes: Callable[[Any, Kernel], None]) -> Any:
    with mlir.write_temporary_ttgir(ttgir) as path:
        native = mlir.load_native_module(path, kernel.compiled.metadata.target)
    pass_manager = ir.pass_manager(native.context)
    add_passes(pass_manager, kernel)
    pass_manager.run(native, "tritonkit")
    return native


def _measure_scratch(kernel: Kernel, module: Module, op: Op) -> int:
    """Return the bytes of scratch shared memory that `op` uses.

    Older Triton releases record no size, so this allocates a function that contains only `op` and reads its total.
    """
    if op.has_trait(Trait.WARP_SPECIALIZE):  # Scratch holds the captures. A buffer takes at least a pointer.
        return sum(value.type.bits // 8 or 8 for value in WarpSpecializeOp(op).capturing_op.operands)
    if op.has_trait(Trait.CALL):
        end_offsets = (
            nested_op.get_integer(OFFSET_ATTRIBUTE) + _measure_scratch(kernel, module, nested_op)
            for nested_op in module.get_callee(op).walk()
            if OFFSET_ATTRIBUTE in nested_op.attributes and not nested_op.has_trait(Trait.FUNCTION)
        )
        return max(end_offsets, default=0)
    isolated_op = op.clone()
    inner_ops = list(isolated_op.walk())
    defined_values = {
        value for nested_op in inner_ops for region in nested_op.regions for block in region for value in block.args
    }
    defined_values.update(result for nested_op in inner_ops for result in nested_op.results)
    isolated_op.attributes.pop(OFFSET_ATTRIBUTE, None)
    function = Op("tt.func", properties={"sym_name": '"isolated"'})
    function.regions = [[body := Block(function)]]
    body.args = list(
        dict.fromkeys(value for nested_op in inner_ops for value in nested_op.operands if value not in defined_values)
    )
    body.ops = [isolated_op, Op("tt.return", list(isolated_op.results))]
    refresh_signature(function)
    top = Op(
        module.top.name, attributes=module.top.attributes | {"ttg.num-warps": f"{module.get_warp_count(op)} : i32"}
    )
    top.regions = [[Block(top, ops=[function])]]
    return _measure_shared_bytes(kernel, to_text(Module(module.aliases, top), locations=False))


@cache_per_kernel
def _measure_shared_bytes(kernel: Kernel, ttgir: str) -> int:
    return int(_run_passes(ttgir, kernel, _add_shared_allocation_pass).get_int_attr("ttg.shared"))


def uses_scratch(op: Op) -> bool:
    return OFFSET_ATTRIBUTE in op.attributes and op.name != "ttg.local_alloc"


def _add_amd_passes(pass_manager: Any, kernel: Kernel) -> None:
    if kernel.module.top.get_integer("ttg.num-ctas") > 1:
        raise UnsupportedKernel("clusters (num_ctas > 1) are not supported on AMD")
    if any(op.name == WARP_PIPELINE_STAGE for op in kernel.read_module().top.walk()):
        raise UnsupportedKernel("the warps of a warp pipeline execute different stages, which is not modeled")
    passes.convert.add_scf_to_cf(pass_manager)
    passes.gluon.add_inliner(pass_manager)
    _add_shared_allocation_pass(pass_manager, kernel)


def read_with_allocations(kernel: Kernel) -> Module:
    """Return the structured TTGIR of `kernel` with allocation offsets, proxy fences and cluster barriers added."""
    module = kernel.read_module()
    all_ops = list(module.top.walk())
    ops = [op for op in all_ops if op.name.startswith(("ttg.", "ttng.", *_SCRATCH_OP_PREFIXES))]
    for index, op in enumerate(ops):
        op.attributes[_INDEX_ATTRIBUTE] = f"{index} : i32"
    native = _run_passes(to_text(module), kernel, _add_amd_passes if is_amd(kernel.compiled) else _add_nvidia_passes)

    is_after_fence = False
    for lowered_op in mlir.from_native(native).top.walk():
        if _INDEX_ATTRIBUTE not in lowered_op.attributes:
            is_after_fence |= lowered_op.name == PROXY_FENCE_OP
            continue
        op = ops[lowered_op.get_integer(_INDEX_ATTRIBUTE)]
        op.attributes |= {
            key: lowered_op.attributes[key] for key in _ALLOCATION_ATTRIBUTES if key in lowered_op.attributes
        }
        if is_after_fence:
            Builder(op).emit_op(PROXY_FENCE_OP)
        is_after_fence = False
    for op in ops:
        del op.attributes[_INDEX_ATTRIBUTE]
    for op in (op for op in ops if uses_scratch(op) and SIZE_ATTRIBUTE not in op.attributes):
        op.attributes[SIZE_ATTRIBUTE] = f"{_measure_scratch(kernel, module, op)} : i32"
    if module.top.get_integer("ttg.num-ctas") > 1:
        _add_cluster_barriers(kernel, all_ops)
    return normalize_amd_ops(module)
