"""Kernels as an inference server launches them: every step has new sizes and new index tensors."""

import random
from collections.abc import Callable

import torch
import triton
import triton.language as tl

type StepFactory = Callable[[random.Random], Callable[[], object]]
"""Draws the sizes and indices of a step, and returns the function that launches it.

The tensors among that function's results are the outputs of the step.
"""

HIDDEN, HEADS, HEAD_DIM, PAGE_SIZE, PAGE_COUNT, EXPERT_COUNT = 4096, 8, 128, 16, 8192, 8
_DECODE_LAYERS, _DECODE_BATCH = 12, 64


@triton.jit(do_not_specialize=["row_count"])
def rms_norm_kernel(x: tl.tensor, weight: tl.tensor, out: tl.tensor, row_count: tl.tensor, WIDTH: tl.constexpr) -> None:
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    values = tl.load(x + row * WIDTH + columns, mask=row < row_count).to(tl.float32)
    scaled = values * tl.rsqrt(tl.sum(values * values) / WIDTH + 1e-6) * tl.load(weight + columns)
    tl.store(out + row * WIDTH + columns, scaled, mask=row < row_count)


@triton.jit(do_not_specialize=["M"])
def swizzled_matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tile_columns = tl.cdiv(N, TILE)
    tile_row, tile_column = tl.swizzle2d(
        tl.program_id(0) // tile_columns, tl.program_id(0) % tile_columns, tl.cdiv(M, TILE), tile_columns, 8
    )
    rows, columns, k = tile_row * TILE + tl.arange(0, TILE), tile_column * TILE + tl.arange(0, TILE), tl.arange(0, STEP)
    accumulator = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, STEP):
        lhs = tl.load(a + (rows % M)[:, None] * K + (start + k)[None, :])
        accumulator = tl.dot(lhs, tl.load(b + (start + k)[:, None] * N + columns[None, :]), accumulator)
    tl.store(c + rows[:, None] * N + columns[None, :], accumulator, mask=(rows < M)[:, None])


@triton.jit
def varlen_attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    sequence_starts: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    start = tl.load(sequence_starts + tl.program_id(2))
    length = tl.load(sequence_starts + tl.program_id(2) + 1) - start
    if tl.program_id(0) * TILE >= length:
        return
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    base = (start * HEADS + tl.program_id(1)) * DIM + tl.arange(0, DIM)[None, :]
    query = tl.load(q + base + rows[:, None] * HEADS * DIM, mask=(rows < length)[:, None], other=0.0)
    maximum, total = tl.full((TILE,), -1e30, tl.float32), tl.zeros((TILE,), tl.float32)
    accumulator = tl.zeros((TILE, DIM), tl.float32)
    for key_start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        keys = key_start + tl.arange(0, TILE)
        offsets, mask = base + keys[:, None] * HEADS * DIM, (keys < length)[:, None]
        scores = tl.dot(query, tl.trans(tl.load(k + offsets, mask=mask, other=0.0))) * DIM**-0.5
        scores = tl.where(rows[:, None] >= keys[None, :], scores, -1e30)
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, correction = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        total, maximum = total * correction + tl.sum(weights, 1), new_maximum
        values = tl.load(v + offsets, mask=mask, other=0.0)
        accumulator = tl.dot(weights.to(values.dtype), values, accumulator * correction[:, None])
    tl.store(out + base + rows[:, None] * HEADS * DIM, accumulator / total[:, None], mask=(rows < length)[:, None])


@triton.jit(do_not_specialize=["sequence_count"])
def searched_decode_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    sequence_count: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    low, high = 0, sequence_count
    while low < high:  # Binary search for the sequence that owns this query tile.
        middle = (low + high) // 2
        if tl.load(query_starts + middle) <= tl.program_id(0):
            low = middle + 1
        else:
            high = middle
    rows, columns = tl.arange(0, 16), tl.arange(0, DIM)
    tile = ((tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * 16 + rows[:, None]) * DIM + columns[None, :]
    query, accumulator = tl.load(q + tile), tl.zeros((16, DIM), tl.float32)
    for start in range(0, tl.load(lengths + low - 1), 32):
        key_tile = tl.load(keys + ((low - 1) * 2048 + start + tl.arange(0, 32))[:, None] * DIM + columns[None, :])
        accumulator = tl.dot(tl.sigmoid(tl.dot(query, tl.trans(key_tile))).to(key_tile.dtype), key_tile, accumulator)
    tl.store(out + tile, accumulator)


@triton.jit
def cache_write_kernel(keys: tl.tensor, cache: tl.tensor, slots: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, WIDTH)
    slot = tl.load(slots + tl.program_id(0))
    tl.store(cache + slot * WIDTH + columns, tl.load(keys + tl.program_id(0) * WIDTH + columns))


@triton.jit
def paged_decode_kernel(
    q: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    page_table: tl.tensor,
    lengths: tl.tensor,
    table_stride: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    sequence, head, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)
    length = tl.load(lengths + sequence)
    query_offsets = (sequence * HEADS + head) * DIM + columns
    query = tl.load(q + query_offsets[None, :] + tl.zeros((16, 1), tl.int32))
    maximum, total = tl.full((16,), -1e30, tl.float32), tl.zeros((16,), tl.float32)
    accumulator = tl.zeros((16, DIM), tl.float32)
    for start in range(0, length, 4 * PAGE):
        positions = start + tl.arange(0, 4 * PAGE)
        mask = positions < length
        pages = tl.load(page_table + sequence * table_stride + positions // PAGE, mask=mask, other=0).to(tl.int64)
        offsets = ((pages * PAGE + positions % PAGE)[:, None] * HEADS + head) * DIM + columns[None, :]
        keys = tl.load(cache + offsets, mask=mask[:, None], other=0.0)
        scores = tl.where(mask[None, :], tl.dot(query, tl.trans(keys)) * DIM**-0.5, -1e30)
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, correction = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        total, maximum = total * correction + tl.sum(weights, 1), new_maximum
        accumulator = tl.dot(weights.to(keys.dtype), keys, accumulator * correction[:, None])
    tl.store(out + query_offsets, tl.max(accumulator / total[:, None], 0))


@triton.jit(do_not_specialize=["token_count"])
def expert_matmul_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    sorted_tokens: tl.tensor,
    tile_experts: tl.tensor,
    token_count: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    tokens = tl.load(sorted_tokens + tl.program_id(0) * TILE + tl.arange(0, TILE))
    expert, mask = tl.load(tile_experts + tl.program_id(0)), (tokens < token_count)[:, None]
    columns, k = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, TILE)
    accumulator = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, TILE):
        lhs = tl.load(x + tokens[:, None] * K + (start + k)[None, :], mask=mask, other=0.0)
        rhs = tl.load(weights + (expert * N + columns[None, :]) * K + (start + k)[:, None])
        accumulator = tl.dot(lhs, rhs, accumulator)
    tl.store(out + tokens[:, None] * N + columns[None, :], accumulator, mask=mask)


def create_tensor(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(*shape, device=device, dtype=torch.float16)


def build_rms_norm(device: str) -> StepFactory:
    x, weight, out = (
        create_tensor(device, 8192, HIDDEN),
        create_tensor(device, HIDDEN),
        create_tensor(device, 8192, HIDDEN),
    )

    def prepare_step(generator: random.Random) -> Callable[[], object]:
        row_count = generator.randint(64, 8192)
        return lambda: (rms_norm_kernel[(row_count,)](x[:row_count], weight, out[:row_count], row_count, HIDDEN), out)

    return prepare_step


def build_swizzled_matmul(device: str) -> StepFactory:
    a, b, c = (create_tensor(device, HIDDEN, HIDDEN) for _ in range(3))

    def prepare_step(generator: random.Random) -> Callable[[], object]:
        m = generator.randint(64, HIDDEN)
        grid = (triton.cdiv(m, 128) * (HIDDEN // 128),)
        return lambda: (swizzled_matmul_kernel[grid](a[:m], b, c[:m], m, HIDDEN, HIDDEN, 128, 64, num_warps=8), c)

    return prepare_step


def build_varlen_attention(device: str) -> StepFactory:
    tensors = [create_tensor(device, 8 * 2048, HEADS, HEAD_DIM) for _ in range(4)]

    def prepare_step(generator: random.Random) -> Callable[[], object]:
        lengths = [generator.randint(16, 2048) for _ in range(8)]
        starts = torch.tensor([0, *lengths], device=device).cumsum(0).int()
        views, grid = [tensor[: sum(lengths)] for tensor in tensors], (triton.cdiv(max(lengths), 64), HEADS, 8)
        return lambda: (varlen_attention_kernel[grid](*views, starts, HEADS, HEAD_DIM, 64), tensors[-1])

    return prepare_step


def build_cache_write(device: str) -> StepFactory:
    keys, cache = (
        create_tensor(device, 4096, HEADS * HEAD_DIM),
        create_tensor(device, PAGE_COUNT * PAGE_SIZE, HEADS * HEAD_DIM),
    )

    def prepare_step(generator: random.Random) -> Callable[[], object]:
        count = generator.randint(16, 4096)
        slots = torch.tensor(generator.sample(range(len(cache)), count), device=device)
        return lambda: (cache_write_kernel[(count,)](keys[:count], cache, slots, HEADS * HEAD_DIM), cache)

    return prepare_step


def build_paged_decode(device: str) -> StepFactory:
    q, out = create_tensor(device, 64, HEADS, HEAD_DIM), create_tensor(device, 64, HEADS, HEAD_DIM)
    cache = create_tensor(device, PAGE_COUNT * PAGE_SIZE, HEADS, HEAD_DIM)
    page_table = torch.randperm(PAGE_COUNT, device=device).int().view(64, -1)

    def prepare_step(generator: random.Random) -> Callable[[], object]:
        count = generator.randint(8, 64)
        lengths = torch.tensor([generator.randint(1, 2048) for _ in range(count)], device=device).int()
        arguments = q[:count], cache, out[:count], page_table[:count], lengths, page_table.stride(0)
        return lambda: (paged_decode_kernel[(count, HEADS)](*arguments, HEADS, HEAD_DIM, PAGE_SIZE), out)

    return prepare_step


def build_searched_decode(device: str) -> StepFactory:
    q, out = create_tensor(device, 64, HEADS, 16, HEAD_DIM), create_tensor(device, 64, HEADS, 16, HEAD_DIM)
    keys, query_starts = create_tensor(device, 64, 2048, HEAD_DIM), torch.arange(65, device=device).int()

    def prepare_step(generator: random.Random) -> Callable[[], object]:
        count = generator.randint(8, 64)
        lengths = torch.tensor([generator.randint(1, 2048) for _ in range(count)], device=device).int()
        arguments = q[:count], keys, out[:count], query_starts, lengths, count
        return lambda: (searched_decode_kernel[(count, HEADS)](*arguments, HEAD_DIM), out)

    return prepare_step


def build_expert_matmul(device: str) -> StepFactory:
    x, weights, out = (
        create_tensor(device, 4096, HIDDEN),
        create_tensor(device, EXPERT_COUNT, 2048, HIDDEN),
        create_tensor(device, 4096, 2048),
    )

    def prepare_step(generator: random.Random) -> Callable[[], object]:
        count = generator.randint(64, 4096)
        routing = [generator.randrange(EXPERT_COUNT) for _ in range(count)]
        tokens: list[int] = []
        experts: list[int] = []
        for expert in range(EXPERT_COUNT):
            routed = [token for token in range(count) if routing[token] == expert]
            tokens += routed + [count] * (-len(routed) % 64)
            experts += [expert] * triton.cdiv(len(routed), 64)
        indices = [torch.tensor(values, device=device) for values in (tokens, experts)]
        grid = (len(experts), 2048 // 64)
        return lambda: (
            expert_matmul_kernel[grid](x[:count], weights, out[:count], *indices, count, 2048, HIDDEN, 64),
            out,
        )

    return prepare_step


def build_decode_graph(device: str) -> StepFactory:
    """A decode step of 12 layers and 60 launches, replayed as a CUDA graph with new lengths and cache slots."""
    batch, width = _DECODE_BATCH, HEADS * HEAD_DIM
    hidden, normalized, weight = (
        create_tensor(device, batch, HIDDEN),
        create_tensor(device, batch, HIDDEN),
        create_tensor(device, HIDDEN),
    )
    projected, attended = create_tensor(device, batch, width), create_tensor(device, batch, width)
    layers = [
        (
            create_tensor(device, HIDDEN, width) / 64,
            create_tensor(device, PAGE_COUNT * PAGE_SIZE, width),
            create_tensor(device, width, HIDDEN),
        )
        for _ in range(_DECODE_LAYERS)
    ]
    page_table = torch.randperm(PAGE_COUNT, device=device).int().view(batch, -1)
    lengths, slots = torch.ones(batch, dtype=torch.int32, device=device), torch.arange(batch, device=device)

    def run_layers() -> None:
        for input_weight, cache, output_weight in layers:
            rms_norm_kernel[(batch,)](hidden, weight, normalized, batch, HIDDEN)
            swizzled_matmul_kernel[(width // 64,)](normalized, input_weight, projected, batch, width, HIDDEN, 64, 64)
            cache_write_kernel[(batch,)](projected, cache, slots, width)
            arguments = projected, cache, attended, page_table, lengths, page_table.stride(0)
            paged_decode_kernel[(batch, HEADS)](*arguments, HEADS, HEAD_DIM, PAGE_SIZE)
            swizzled_matmul_kernel[(HIDDEN // 64,)](attended, output_weight, hidden, batch, HIDDEN, width, 64, 64)

    run_layers()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run_layers()

    def replay_graph() -> object:
        graph.replay()
        return hidden, run_layers  # The closure of `run_layers` keeps the graph's arguments alive.

    def prepare_step(generator: random.Random) -> Callable[[], object]:
        lengths.copy_(torch.tensor([generator.randint(1, 2048) for _ in range(batch)]))
        slots.copy_(torch.tensor(generator.sample(range(PAGE_COUNT * PAGE_SIZE), batch)))
        return replay_graph

    return prepare_step


EAGER_WORKLOADS = {
    "rms_norm": build_rms_norm,
    "swizzled_matmul": build_swizzled_matmul,
    "varlen_attention": build_varlen_attention,
    "cache_write": build_cache_write,
    "paged_decode": build_paged_decode,
    "searched_decode": build_searched_decode,
    "expert_matmul": build_expert_matmul,
}
WORKLOADS = EAGER_WORKLOADS | {"decode_graph": build_decode_graph}
