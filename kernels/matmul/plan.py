"""The compiled launches of one matmul: optional packing, the matmul kernel, and an optional split-K reduction."""

import copy
import functools
import math
from typing import Any

import torch

from tritonkit.compiler.compat.ptxas import assemble_ptx
from tritonkit.compiler.compat.targets import Target
from tritonkit.compiler.runtime.device import enable_tf32_rounding, precompute_cache_keys
from tritonkit.compiler.runtime.direct_launch import (
    ClusterBinary,
    Descriptor,
    LaunchSequence,
    LaunchStep,
    TensorPlaceholder,
)
from tritonkit.kernels.matmul.blackwell import blackwell_matmul
from tritonkit.kernels.matmul.config import (
    ALIGNMENT,
    CODES_PER_WORD,
    Config,
    build_kernel_spec,
    ceil_div,
    get_wave_size,
    merges_right_loads,
    resolve_planes,
)
from tritonkit.kernels.matmul.cubin import narrow_wgmma
from tritonkit.kernels.matmul.epilogue import OutputArguments
from tritonkit.kernels.matmul.generic import portable_matmul
from tritonkit.kernels.matmul.hopper import hopper_matmul
from tritonkit.kernels.matmul.matrices import MatmulDescriptor, MatrixBatch
from tritonkit.kernels.matmul.packing import PACKING_TILE_SIZE, pack_operands
from tritonkit.kernels.matmul.placeholders import (
    PLACEHOLDER_INT32,
    PLACEHOLDER_INT64,
    get_placeholder_int,
    make_placeholder_descriptor,
    make_placeholder_pointer,
    wrap_in_constexpr,
)
from tritonkit.kernels.matmul.ptx.multicast import SharedBox, add_multicast
from tritonkit.kernels.matmul.ptx.pipeline import merge_right_loads, remove_initialization_barriers
from tritonkit.kernels.matmul.ptx.wgmma_width import set_wgmma_width
from tritonkit.kernels.matmul.reduction import REDUCTION_BLOCK_SIZE, TileGeometry, reduce_partials
from tritonkit.kernels.matmul.scales import ScaleArguments
from tritonkit.kernels.matmul.tile_scheduler import TileSchedule, build_tile_schedule
from tritonkit.kernels.matmul.workspace import Workspace

precompute_cache_keys(hopper_matmul, blackwell_matmul, portable_matmul, reduce_partials, pack_operands)

_TENSOR_PLACEHOLDERS = tuple(map(TensorPlaceholder, range(10)))
_A, _B, _BIAS, _OUT, _SCALE_A, _SCALE_B, _PACKED_A, _PACKED_B, _PARTIALS, _REPAIR_FLAG = _TENSOR_PLACEHOLDERS
_REPAIR_CONFIG = Config("portable", 64, 128, 16, 4)


def _make_base_pointer(matrices: MatrixBatch) -> torch.Tensor:
    return make_placeholder_pointer(matrices.dtype, matrices.is_base_aligned)


def _describe_boxes(
    base: TensorPlaceholder, operand: MatrixBatch, line_count: int, depth: int, k_major: bool
) -> Descriptor:
    operand, block = (operand, [1, line_count, depth]) if k_major else (operand.transposed, [1, depth, line_count])
    assert operand.aligned_strides
    return Descriptor(base, operand.shape, operand.aligned_strides, block)


@functools.cache
def _assemble_direct_cubin(compiled: Any, unused_bytes: int | None, shared_boxes: tuple[SharedBox, ...]) -> bytes:
    """Assemble the variant for direct launches. Unless `unused_bytes` is None, it goes to `merge_right_loads`."""
    ptx = remove_initialization_barriers(compiled.asm["ptx"])
    ptx = ptx if unused_bytes is None else merge_right_loads(ptx, unused_bytes)
    ptx = add_multicast(ptx, shared_boxes) if shared_boxes else ptx
    return compiled.kernel if ptx == compiled.asm["ptx"] else assemble_ptx(compiled, ptx)


class LaunchBuilder:
    """Builds the compile-time and launch arguments of each kernel. Only the `build_*` methods compile."""

    def __init__(self, matmul: MatmulDescriptor, config: Config, target: Target, is_repair: bool = False) -> None:
        problem = matmul.problem
        self._matmul, self._config, self._target = matmul, config, target
        self.spec = build_kernel_spec(problem, config)
        has_repair_flag = is_repair or self.spec.plane_count > 1
        self.schedule = build_tile_schedule(problem, config, target.sm_count)
        self._use_pdl = target.capability >= 90
        packed_a, packed_b = (x.planes if self.spec.plane_count > 1 else x.packed for x in (matmul.a, matmul.b))
        self.a, self.b = packed_a if config.pack_a else matmul.a, packed_b if config.pack_b else matmul.b
        scale_sources = [(_SCALE_A, matmul.scale_a), (_SCALE_B, matmul.scale_b)][:: -1 if config.swap else 1]
        self._scale_arguments = tuple(
            ScaleArguments(base, *x.shape[1:], *x.strides[1:]) for base, x in scale_sources if x
        )
        self._placeholder_scales = tuple(
            ScaleArguments(
                make_placeholder_pointer(x.dtype, bool(matmul.encoding)),
                *map(get_placeholder_int, (*x.shape[1:], *x.strides[1:])),
            )
            for _, x in scale_sources
            if x
        )
        self.partial_element_count = (
            (self.schedule.item_count - self.schedule.unsplit_tile_count) * config.rows * config.columns
        )
        self._placeholder_result = OutputArguments(
            make_placeholder_pointer(matmul.out.dtype, problem.out_aligned),
            matmul.bias and make_placeholder_pointer(matmul.bias, is_aligned=False),
            make_placeholder_pointer(torch.float32) if self.spec.can_split else None,
            make_placeholder_pointer(torch.int32) if has_repair_flag else None,
            *(get_placeholder_int(problem.m), get_placeholder_int(problem.n), PLACEHOLDER_INT64, PLACEHOLDER_INT64),
        )
        self._placeholder_schedule = TileSchedule(*map(get_placeholder_int, self.schedule))
        self._result_arguments = (
            _OUT,
            matmul.bias and _BIAS,
            _PARTIALS if self.spec.can_split else None,
            _REPAIR_FLAG if has_repair_flag else None,
            *matmul.out.shape[1:],
            *matmul.out.strides[:2],
        )

    def _build_descriptors(self) -> tuple[Descriptor, Descriptor]:
        """Return the descriptors of the left and the right operand."""
        spec, config = self.spec, self._config
        a, b = (_PACKED_A if config.pack_a else _A, self.a), (_PACKED_B if config.pack_b else _B, self.b)
        left, right = (b, a) if spec.is_swapped else (a, b)
        left_depth = spec.tile_depth // (CODES_PER_WORD if spec.weight_format else 1)
        return (
            _describe_boxes(*left, spec.warpgroup_rows[-1], left_depth, spec.left_k_major),
            _describe_boxes(*right, spec.box_columns, spec.tile_depth, spec.right_k_major),
        )

    def get_matmul_call(self) -> tuple[Any, tuple[Any, ...]]:
        """Return the matmul kernel and the arguments to compile it for."""
        spec = self.spec
        common_args = (self._placeholder_result, self._placeholder_schedule, wrap_in_constexpr(self.spec))
        if self._config.family == "portable":
            strides = (PLACEHOLDER_INT64,) * 3
            operands = (
                make_placeholder_pointer(self.a.dtype, spec.is_left_vectorized),
                make_placeholder_pointer(self.b.dtype, spec.is_right_vectorized),
            )
            return portable_matmul, (
                *operands,
                *common_args,
                self._placeholder_scales,
                PLACEHOLDER_INT64,
                strides,
                strides,
                self._use_pdl,
            )
        dtypes = (self.b.dtype, self.a.dtype) if spec.is_swapped else (self.a.dtype, self.b.dtype)
        block_shapes = (descriptor.block_shape for descriptor in self._build_descriptors())
        args = (*map(make_placeholder_descriptor, dtypes, block_shapes), *common_args)
        if self._config.family == "blackwell":
            return blackwell_matmul, args
        return hopper_matmul, (*args, self._placeholder_scales)

    def build_matmul_launch(self) -> LaunchStep:
        config, (kernel, args) = self._config, self.get_matmul_call()
        compiled = kernel.warmup(*args, grid=(1,), launch_pdl=self._use_pdl)
        common_args = self._result_arguments, self.schedule, args[4]
        if config.family == "portable":
            strides = [(x.strides[0] if x.shape[0] > 1 else 0, *x.strides[1:]) for x in (self.a, self.b)]
            return LaunchStep(
                compiled,
                self.schedule.item_count,
                (
                    _A,
                    _B,
                    *common_args,
                    self._scale_arguments,
                    self.a.shape[2],
                    *strides,
                    self._use_pdl,
                ),
            )
        if self.spec.padded_columns != self.spec.tile_columns:
            set_wgmma_width(compiled, self.spec.tile_columns)
        if self.spec.tf32:
            enable_tf32_rounding(compiled)
        program_count = min(self.schedule.item_count, get_wave_size(config, self._target.sm_count))
        return LaunchStep(
            compiled,
            program_count,
            (*self._build_descriptors(), *common_args, *[self._scale_arguments] * (config.family == "hopper")),
            cluster_size=max(math.prod(config.cluster), 1 + (config.placement == "paired")),
            is_serialized=config.placement == "ordered",
        )

    def specialize_matmul_launch(self, step: LaunchStep) -> LaunchStep:
        """Return `step` for a direct launch, which computes and loads only `config.columns` columns, and multicasts."""
        config, spec, compiled = self._config, self.spec, step.compiled
        if config.family != "hopper":
            return step
        has_ptx, is_narrowed = "ptx" in compiled.asm, config.is_dynamic and config.columns < spec.padded_columns
        descriptor_metadata, schedule = copy.deepcopy(compiled.metadata.tensordesc_meta), self.schedule
        merges_loads = has_ptx and merges_right_loads(resolve_planes(self._matmul.problem, config.family), config)
        unused_bytes = (schedule.loaded_columns - config.columns) * config.depth * self.a.dtype.itemsize
        # A tensor map allows any line count, whereas Triton's block shapes are powers of two.
        if merges_loads or (is_narrowed and spec.right_k_major):
            descriptor_metadata[1]["block_size"][1] = config.columns
            schedule = schedule._replace(loaded_columns=config.columns)
        # The kernel then reads only half of the columns, and TMA's zero fill of the rest would be the bottleneck.
        if spec.scales_group_sums and self._matmul.problem.m <= config.columns // 2:
            descriptor_metadata[1]["block_size"][1] = config.columns // 2
            schedule = schedule._replace(loaded_columns=config.columns // 2)
        shared_boxes = []
        for index, program_count in enumerate(reversed(config.cluster)):
            if has_ptx and program_count > 1:
                box = descriptor_metadata[index]["block_size"]
                is_variable = index == 1 and spec.right_k_major and config.is_dynamic
                shared_boxes.append(SharedBox(index, None if is_variable else box[1], box[2] * self.a.dtype.itemsize))
                box[1] //= 2

        def build_binary() -> ClusterBinary:
            cubin = (
                _assemble_direct_cubin(compiled, unused_bytes if merges_loads else None, tuple(shared_boxes))
                if has_ptx
                else compiled.kernel
            )
            return ClusterBinary(narrow_wgmma(cubin, config.columns) if is_narrowed else cubin, descriptor_metadata)

        return step._replace(args=(*step.args[:3], schedule, *step.args[4:]), build_cluster_binary=build_binary)

    def build_repair_launch(self) -> LaunchStep:
        """Return the launch that follows a product of planes. `planes.py` describes it."""
        return LaunchBuilder(self._matmul, _REPAIR_CONFIG, self._target, is_repair=True).build_matmul_launch()

    def build_packing_launch(self) -> LaunchStep:
        pointers: list[torch.Tensor | None] = []
        geometries, placeholders, tile_counts, divisors = [], [], [], []
        matmul, k = self._matmul, self._matmul.a.shape[2]
        packed = self.a if self._config.pack_a else self.b
        pitch = packed.strides[1] // self.spec.plane_count
        for operand, is_packed in ((matmul.a, self._config.pack_a), (matmul.b, self._config.pack_b)):
            batch, line_count, _ = operand.shape
            pointers += (
                [
                    _make_base_pointer(operand),
                    make_placeholder_pointer(operand.dtype if self.spec.plane_count == 1 else packed.dtype),
                ]
                if is_packed
                else [None, None]
            )
            geometries.append((line_count, *operand.strides) if is_packed else (0, 0, 0, 0))
            # The line count affects vectorization only if the lines are the contiguous dimension.
            is_generic = is_packed and operand.strides[2] == 1
            placeholders.append(
                (get_placeholder_int(line_count), *geometries[-1][1:]) if is_generic else geometries[-1]
            )
            tile_counts.append(
                batch * ceil_div(line_count, PACKING_TILE_SIZE) * ceil_div(pitch, PACKING_TILE_SIZE) if is_packed else 0
            )
            divisor = math.gcd(k, *operand.strides[:2], ALIGNMENT // operand.dtype.itemsize)
            divisors.append(divisor if is_packed and operand.strides[1] > 1 else 1)
        scalar_args = (k, pitch, tile_counts[0], *divisors, self._use_pdl)
        pointers.append(self._placeholder_result.repair_flag)
        compiled = pack_operands.warmup(*pointers, *placeholders, *scalar_args, grid=(1,), launch_pdl=self._use_pdl)
        # After a matmul that fills the GPU, PDL would schedule all the packing programs on the few idle SMs.
        return LaunchStep(
            compiled,
            sum(tile_counts),
            (_A, _PACKED_A, _B, _PACKED_B, _REPAIR_FLAG, *geometries, *scalar_args),
            is_serialized=self._config.placement == "ordered",
        )

    def build_reduction_launch(self) -> LaunchStep:
        spec, config = self.spec, self._config
        tile = (config.columns, config.rows) if config.swap else (config.rows, config.columns)
        geometry = TileGeometry(*tile, math.prod(tile) // REDUCTION_BLOCK_SIZE, spec.cluster_columns, int(config.swap))
        constants = (spec.vector_size, spec.activation, self._use_pdl)
        compiled = reduce_partials.warmup(
            self._placeholder_result,
            self._placeholder_schedule,
            TileGeometry(*[PLACEHOLDER_INT32] * len(geometry)),
            *constants,
            grid=(1,),
            launch_pdl=self._use_pdl,
        )
        return LaunchStep(
            compiled,
            self.partial_element_count // self.schedule.split_count // REDUCTION_BLOCK_SIZE,
            (self._result_arguments, self.schedule, geometry, *constants),
        )


class Plan:
    """The compiled launches and the workspace layout for one `MatmulDescriptor`."""

    def __init__(self, matmul: MatmulDescriptor, config: Config, target: Target, is_cuda: bool = True) -> None:
        builder = LaunchBuilder(matmul, config, target)
        self.config, self.matmul_launch = config, builder.build_matmul_launch()
        packing = [builder.build_packing_launch()] if config.pack_a or config.pack_b else []
        following_steps = [builder.build_reduction_launch()] if builder.partial_element_count else []
        if builder.spec.plane_count > 1:
            following_steps.append(builder.build_repair_launch())
        self._launch_sequence, self._direct_sequence = (
            LaunchSequence([*packing, step, *following_steps], len(_TENSOR_PLACEHOLDERS))
            for step in (self.matmul_launch, builder.specialize_matmul_launch(self.matmul_launch))
        )
        buffers = [
            (config.pack_a * builder.a.shape[0] * builder.a.strides[0], builder.a.dtype),
            (config.pack_b * builder.b.shape[0] * builder.b.strides[0], builder.b.dtype),
            (builder.partial_element_count, torch.float32),
            (int(builder.spec.plane_count > 1), torch.int32),
        ]
        self._workspace = Workspace(buffers, is_cuda)

    def __call__(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        scale_a: torch.Tensor | None = None,
        scale_b: torch.Tensor | None = None,
    ) -> None:
        """Launch the kernels. Only the tensors' addresses are read; their layouts must match the descriptor."""
        if self._launch_sequence.needs_triton_launcher():
            if scale_b is not None and scale_b.itemsize == 2:
                scale_b = scale_b.view(-1).view(torch.int32)  # A scale and its zero point are one word.
            scratch = self._workspace.allocate_separately(out)
            self._launch_sequence.launch_through_triton(a, b, bias, out, scale_a, scale_b, *scratch)
            return
        workspace = self._workspace.allocate(out) if self._workspace.byte_count else out
        start, bias_address = workspace.data_ptr(), 0 if bias is None else bias.data_ptr()
        _, packed_b_offset, partials_offset, flag_offset = self._workspace.offsets
        self._direct_sequence.direct_launcher(
            a.data_ptr(),
            b.data_ptr(),
            bias_address,
            out.data_ptr(),
            0 if scale_a is None else scale_a.data_ptr(),
            0 if scale_b is None else scale_b.data_ptr(),
            start,
            start + packed_b_offset,
            start + partials_offset,
            start + flag_offset,
        )
