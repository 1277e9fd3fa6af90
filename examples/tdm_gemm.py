"""Run with `tritonkit isa --target gfx1250`, or with `tritonkit check --target gfx1250`."""

import torch

from tritonkit.kernels.amd_gemm import gemm

a, b = (torch.randn(512, 512, device="cuda", dtype=torch.float16) for _ in range(2))
torch.testing.assert_close(gemm(a, b), (a.float() @ b.float()).half(), atol=1e-2, rtol=1e-2)
