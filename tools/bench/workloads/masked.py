"""Typical kernels for arbitrary sizes, in which every access has a mask. They are the workloads for `optimize`."""

import torch
import triton
import triton.language as tl

from tritonkit.tools.bench.workloads.problems import Problem, make_random_tensor

_GROUP_ROWS = 8


@triton.jit
def masked_matmul(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    c_stride: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    tile, group_tiles = tl.program_id(0), GROUP * tl.cdiv(N, BN)
    first_row = tile // group_tiles * GROUP
    group_rows = min(tl.cdiv(M, BM) - first_row, GROUP)
    m = (first_row + tile % group_tiles % group_rows) * BM + tl.arange(0, BM)
    n = tile % group_tiles // group_rows * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    lhs, rhs = a + m[:, None] * a_stride + k[None, :], b + k[:, None] * b_stride + n[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(K, BK)):
        k_mask = k < K - step * BK
        x = tl.load(lhs, (m[:, None] < M) & k_mask[None, :], other=0.0)
        y = tl.load(rhs, k_mask[:, None] & (n[None, :] < N), other=0.0)
        acc = tl.dot(x, y, acc)
        lhs += BK
        rhs += BK * b_stride
    tl.store(c + m[:, None] * c_stride + n[None, :], acc.to(c.dtype.element_ty), (m[:, None] < M) & (n[None, :] < N))


@triton.jit
def masked_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    head, d = tl.program_id(1), tl.arange(0, D)
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    rows = (head * query_count + m[:, None]) * D + d[None, :]
    query = tl.load(q + rows, m[:, None] < query_count, other=0.0)
    row_max = tl.full((BM,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, D), tl.float32)
    for start in range(0, key_count, BN):
        n = start + tl.arange(0, BN)
        key = tl.load(k + (head * key_count + n[None, :]) * D + d[:, None], n[None, :] < key_count, other=0.0)
        s = tl.where(n[None, :] < key_count, tl.dot(query, key) * scale, -float("inf"))
        new_row_max = tl.maximum(row_max, tl.max(s, 1))
        p = tl.exp2(s - new_row_max[:, None])
        rescale = tl.exp2(row_max - new_row_max)
        row_sum = row_sum * rescale + tl.sum(p, 1)
        value = tl.load(v + (head * key_count + n[:, None]) * D + d[None, :], n[:, None] < key_count, other=0.0)
        acc = tl.dot(p.to(tl.float16), value, acc * rescale[:, None])
        row_max = new_row_max
    tl.store(out + rows, (acc / row_sum[:, None]).to(tl.float16), m[:, None] < query_count)


@triton.jit
def masked_layer_norm(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, N: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr
) -> None:
    x += tl.program_id(0) * N
    out += tl.program_id(0) * N
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):
        j = start + tl.arange(0, BLOCK)
        total += tl.load(x + j, j < N, other=0.0).to(tl.float32)
    mean = tl.sum(total) / N
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):
        j = start + tl.arange(0, BLOCK)
        centered = tl.where(j < N, tl.load(x + j, j < N, other=0.0).to(tl.float32) - mean, 0.0)
        squares += centered * centered
    inverse_std = 1 / tl.sqrt(tl.sum(squares) / N + eps)
    for start in range(0, N, BLOCK):
        j = start + tl.arange(0, BLOCK)
        normalized = (tl.load(x + j, j < N, other=0.0).to(tl.float32) - mean) * inverse_std
        tl.store(out + j, normalized * tl.load(weight + j, j < N) + tl.load(bias + j, j < N), j < N)


def build_matmul_problem(device: str, m: int, n: int, k: int) -> Problem:
    a, b, c = make_random_tensor(device, m, k), make_random_tensor(device, k, n), make_random_tensor(device, m, n)
    kernel = masked_matmul[(triton.cdiv(m, 128) * triton.cdiv(n, 128),)]
    return Problem(
        lambda: kernel(a, b, c, m, n, k, k, n, n, 128, 128, 64, _GROUP_ROWS), c, lambda: a.float() @ b.float()
    )


def build_attention_problem(device: str, head_count: int, query_count: int, key_count: int) -> Problem:
    q, k, v, out = (
        make_random_tensor(device, head_count, length, 64)
        for length in (query_count, key_count, key_count, query_count)
    )
    kernel = masked_attention[(triton.cdiv(query_count, 128), head_count)]
    return Problem(
        lambda: kernel(q, k, v, out, query_count, key_count, 0.125 * 1.4426950408889634, 64, 128, 64),
        out,
        lambda: torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float()),
    )


def build_layer_norm_problem(device: str, row_count: int, n: int) -> Problem:
    x = make_random_tensor(device, row_count, n)
    weight = make_random_tensor(device, n)
    bias = make_random_tensor(device, n)
    out = make_random_tensor(device, row_count, n)
    return Problem(
        lambda: masked_layer_norm[(row_count,)](x, weight, bias, out, n, 1e-5, 1024),
        out,
        lambda: torch.nn.functional.layer_norm(x.float(), (n,), weight.float(), bias.float()),
    )
