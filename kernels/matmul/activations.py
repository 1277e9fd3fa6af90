"""The activation functions that can be fused into the epilogue. They are evaluated in fp32."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_LOG2_E = gl.constexpr(1.4426950408889634)
# A least-squares polynomial fit on [0, 6] to log2 of the normal distribution's upper tail, highest power first. The
# polynomial keeps decreasing beyond 6.
_LOG2_TAIL = gl.constexpr((-3.0502025e-04, 5.7546473e-03, -4.8280150e-02, -0.46370211, -1.1494633, -1.0001253))


@gluon.jit
def _emit_unary_ptx(INSTRUCTION: gl.constexpr, x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(INSTRUCTION, "=f,f", [x], gl.float32, is_pure=True, pack=1)


@gluon.jit
def _sigmoid(x: gl.tensor) -> gl.tensor:
    return _emit_unary_ptx("rcp.approx.ftz.f32 $0, $1;", 1 + gl.exp2(x * -_LOG2_E))


@gluon.jit
def _relu(x: gl.tensor) -> gl.tensor:
    return gl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@gluon.jit
def _approximate_gelu(x: gl.tensor) -> gl.tensor:
    """Return GELU to within 1.1e-5, in a third of the instructions. That is accurate enough for 16-bit results."""
    magnitude = gl.minimum(gl.abs(x), 16.0)
    exponent = magnitude * _LOG2_TAIL[0] + _LOG2_TAIL[1]
    for i in gl.static_range(2, 6):
        exponent = exponent * magnitude + _LOG2_TAIL[i]
    return _relu(x) - magnitude * gl.exp2(exponent)


@gluon.jit
def apply_activation(x: gl.tensor, NAME: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """Apply the activation `NAME`, if any, and convert to `dtype`. NaN propagates, as in torch."""
    if NAME is not None:
        x = x.to(gl.float32)
        if NAME == "relu":
            x = _relu(x)
        elif NAME == "gelu" and dtype.primitive_bitwidth == 16:
            x = _approximate_gelu(x)
        elif NAME == "gelu":
            x *= 0.5 + 0.5 * gl.erf(x * 0.7071067811865476)
        elif NAME == "gelu_tanh":
            x *= _sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        else:
            gl.static_assert(NAME == "silu")
            x *= _sigmoid(x)
    return x.to(dtype)


@gluon.jit
def apply_swiglu(gate: gl.tensor, up: gl.tensor) -> gl.tensor:
    """Return `silu(gate) * up`, in their dtype."""
    return (apply_activation(gate, "silu", gl.float32) * up.to(gl.float32)).to(up.dtype)
