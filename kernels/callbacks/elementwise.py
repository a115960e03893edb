"""Evaluates a scalar jaxpr on tiles inside a kernel, rewriting what Mosaic GPU cannot lower."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tilemax.kernels.callbacks import graph, lookups
from tilemax.kernels.runtime import registers
from tilemax.kernels.runtime.registers import divide

Array = jax.Array
_LOG2_E = math.log2(math.e)
# When a callback is refused, these are only the symptom.
DATA_MOVEMENT = graph.RESHAPES | {"concatenate", "stack", "slice", "dynamic_slice", "convert_element_type", "iota"}


def register_dtype(dtype: Any) -> np.dtype:
    """The type in which a kernel computes values of `dtype`."""
    dtype = np.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    return dtype if dtype.kind == "b" else np.dtype(np.uint32 if dtype.kind == "u" else np.int32)


def loadable(operand: Array) -> Array:
    """An operand in a type that kernels load."""
    return operand if operand.dtype in (jnp.bfloat16, jnp.float16) else operand.astype(register_dtype(operand.dtype))


def bodies(eqn: Any) -> Sequence[Any]:
    """The jaxprs inside an equation that `evaluate` steps into."""
    if eqn.primitive.name == "cond":
        return eqn.params["branches"]
    if eqn.primitive.name in ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"):
        return [eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]]
    return []


def evaluate(jaxpr: Any, args: Sequence[Any], like: Array) -> list[Array]:
    widened = [x if x is None or callable(x) else _widen(x) for x in args]
    return _as_tiles(_evaluate(jaxpr, widened, like), like)


def _widen(x: Array) -> Array:
    return x.astype(register_dtype(x.dtype))


def _as_tiles(values: Sequence[Array], like: Array) -> list[Array]:
    return [x if x.ndim else registers.expand(x, like) for x in values]


def _evaluate(jaxpr: Any, args: Sequence[Any], like: Array) -> list[Array]:
    known = dict(zip(jaxpr.invars, args, strict=True))
    constants = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))

    def read(atom: Any) -> Any:
        if isinstance(atom, core.Literal) or atom in constants:
            value = atom.val if isinstance(atom, core.Literal) else constants[atom]
            return jnp.asarray(np.asarray(value).astype(register_dtype(atom.aval.dtype)).reshape(()))
        return known[atom]

    def aligned(values: Sequence[Array]) -> Sequence[Array]:
        return _as_tiles(values, like) if any(x.ndim for x in values) else values

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if lookups.is_lookup(eqn):
            results = [_widen(operands[0](operands[1]))]
        elif eqn.primitive.name == "cond":
            branches = [_evaluate(branch, operands[1:], like) for branch in bodies(eqn)]
            results = [_select(*aligned([operands[0], *cases])) for cases in zip(*branches, strict=True)]
        elif bodies(eqn):
            results = _evaluate(bodies(eqn)[0], operands, like)
        elif not supports(eqn):  # Callbacks are checked when they are called, but their derivatives only here.
            raise ValueError(f'no kernel can run `{eqn.primitive.name}` in a callback\'s derivative; use backend="xla"')
        else:
            params = {name: eqn.params[name] for name in _PARAMETERS.get(eqn.primitive.name, ())}
            results = [RULES[eqn.primitive.name](*aligned(operands), **params)]
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _full(like: Array, value: Any, dtype: Any = np.float32) -> Array:
    scalar = jnp.asarray(value, dtype)
    return registers.expand(scalar, like) if like.ndim else scalar


def _where(condition: Array, a: Any, b: Any) -> Array:
    return lax.select(condition, *(x if isinstance(x, Array) else _full(condition, x) for x in (a, b)))


def _select(which: Array, *cases: Array) -> Array:
    if which.dtype == jnp.bool_:
        return lax.select(which, cases[-1], cases[0])
    return functools.reduce(lambda rest, case: lax.select(which == case[0], case[1], rest), enumerate(cases), cases[0])


def _convert(x: Array, *, new_dtype: np.dtype) -> Array:
    target = register_dtype(new_dtype)
    if x.dtype == jnp.bool_:
        return x if target.kind == "b" else lax.select(x, _full(x, 1, target), _full(x, 0, target))
    if target.kind == "b":
        return x != 0
    x, spare_bits = x.astype(target), 32 - 8 * np.dtype(new_dtype).itemsize
    if spare_bits <= 0:
        return x
    return x.astype(new_dtype).astype(target) if target.kind == "f" else (x << spare_bits) >> spare_bits


def _of_booleans(on_booleans: Callable[..., Array], otherwise: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *args: (on_booleans if args[0].dtype == jnp.bool_ else otherwise)(*args)


def _not(x: Array) -> Array:
    return x ^ (True if x.dtype == jnp.bool_ else ~np.zeros((), x.dtype))


def _floor(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return _where(nearest > x, nearest - 1, nearest)


def _remainder(a: Array, b: Array) -> Array:
    if a.dtype.kind in "iu":
        return lax.rem(a, b)
    size, step = jnp.abs(a), jnp.abs(b)
    rest = registers.fma(-_floor(divide(size, step)), step, size)
    rest = _where(rest < 0, rest + step, _where(rest >= step, rest - step, rest))  # The quotient may be off by one.
    return _where(size < step, a, _where(a < 0, -rest, rest))


def _reciprocal(x: Array) -> Array:
    return divide(_full(x, 1), x)


def _exp(x: Array) -> Array:
    return registers.exp2(x * _LOG2_E)


def _log1p(x: Array) -> Array:
    """Scaling by the rounding error of `1 + x` restores the digits that the sum lost."""
    y = 1 + x
    return _where((y == 1) | (y == np.inf), x, lax.log(y) * divide(x, y - 1))


def _expm1(x: Array) -> Array:
    series = functools.reduce(lambda rest, n: 1 + rest * x * (1 / n), range(8, 1, -1), _full(x, 1))
    return _where(jnp.abs(x) < 0.5, x * series, _exp(x) - 1)


def _integer_power(x: Array, *, y: int) -> Array:
    if y < 0:
        return _reciprocal(_integer_power(x, y=-y))
    return _full(x, 1, x.dtype) if y == 0 else x if y == 1 else lax.integer_pow(x, y)


def _power(x: Array, y: Array) -> Array:
    y = y.astype(jnp.float32)
    size = registers.exp2(y * lax.log(jnp.abs(x)) * _LOG2_E)
    signed = _where(_floor(y) != y, np.nan, _where(_floor(y * 0.5) != y * 0.5, -size, size))
    return _where((y == 0) | (x == 1), 1, _where(x < 0, signed, size))


def _erfc(x: Array) -> Array:
    """Past 1.5, where `1 - erf` runs out of digits, Laplace's continued fraction takes over."""
    z = jnp.clip(x, 1.5, 12)
    numerator, denominator = z, _full(z, 1)
    for n in range(20, 0, -1):
        numerator, denominator = z * numerator + n / 2 * denominator, numerator
    tail = _exp(-z * z) * divide(denominator, numerator) * (1 / math.sqrt(math.pi))
    return _where(x > 1.5, tail, 1 - lax.erf(x))


def _polynomial(x: Array, *coefficients: Array) -> Array:
    return functools.reduce(lambda rest, coefficient: rest * x + coefficient, reversed(coefficients))


def _identity(x: Array) -> Array:
    return x


def supports(eqn: Any) -> bool:
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if eqn.primitive.name == "bitcast_convert_type" and any(aval.dtype.itemsize != 4 for aval in avals):
        return False
    return eqn.primitive.name in RULES and all(aval.size == 1 for aval in avals)


_PARAMETERS = {
    "bitcast_convert_type": ["new_dtype"],
    "convert_element_type": ["new_dtype"],
    "empty2": ["dtype"],
    "integer_pow": ["y"],
    "round": ["rounding_method"],
}
_AS_THEY_ARE = (
    "abs add atan2 clamp cos erf ge gt le log lt mul neg round shift_left "
    "shift_right_arithmetic shift_right_logical sign sin square sub tanh"
)
RULES: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in _AS_THEY_ARE.split()},
    **dict.fromkeys(("reshape", "squeeze", "broadcast_in_dim", "stop_gradient", "copy", "pvary"), _identity),
    "add_any": lax.add,
    "and": lax.bitwise_and,
    "bitcast_convert_type": registers.bitcast,
    "ceil": lambda x: -_floor(-x),
    "convert_element_type": _convert,
    "cosh": lambda x: 0.5 * (_exp(x) + _exp(-x)),
    "div": lambda a, b: lax.div(a, b) if a.dtype.kind in "iu" else divide(a, b),
    "empty2": lambda *, dtype: jnp.zeros((), register_dtype(dtype)),  # What `cond` saves for a branch not taken.
    "eq": _of_booleans(lambda a, b: _not(a ^ b), lax.eq),
    "erfc": _erfc,
    "exp": _exp,
    "exp2": registers.exp2,
    "expm1": _expm1,
    "floor": _floor,
    "fmuladd": lambda a, b, c: a * b + c,
    "integer_pow": _integer_power,
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "log1p": _log1p,
    "log2": lambda x: lax.log(x) * _LOG2_E,
    "logistic": lambda x: _reciprocal(1 + _exp(-x)),
    "max": _of_booleans(lax.bitwise_or, lax.max),
    "min": _of_booleans(lax.bitwise_and, lax.min),
    "ne": _of_booleans(lax.bitwise_xor, lax.ne),
    "not": _not,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "or": lax.bitwise_or,
    "polynomial": _polynomial,
    "pow": _power,
    "rem": _remainder,
    "rsqrt": lambda x: _reciprocal(registers.sqrt(x)),
    "select_n": _select,
    "sinh": lambda x: 0.5 * (_expm1(x) - _expm1(-x)),
    "sqrt": registers.sqrt,
    "tan": lambda x: divide(lax.sin(x), lax.cos(x)),
    "atan": lambda x: lax.atan2(x, _full(x, 1)),
    "tilemax_multiply_high": registers.multiply_high,
    "tilemax_tanh": registers.tanh,
    "xor": lax.bitwise_xor,
}
