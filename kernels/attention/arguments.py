"""Checks attention's arguments, and turns its keywords into `Rules` and operands."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilemax.kernels import callbacks
from tilemax.kernels.attention.masking import dropout
from tilemax.kernels.attention.masking.formulas import (
    Formula,
    Indices,
    Parameter,
    integers,
    reals,
    typed_array,
)
from tilemax.kernels.attention.masking.masks import as_mask
from tilemax.kernels.attention.masking.scores import Score, as_score
from tilemax.kernels.attention.masking.variants import Variant, known_scalar
from tilemax.kernels.attention.plan.problem import Rules, arithmetic_dtype
from tilemax.kernels.checks import beyond_int32, is_known, saturated
from tilemax.kernels.dispatch import backends
from tilemax.kernels.mosaic import registers
from tilemax.kernels.mosaic.indices import INDEX_LIMIT

_DTYPES = tuple(map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))
_NARROWING = {
    "bfloat16": jnp.bfloat16,
    "BF16_BF16_F32": jnp.bfloat16,
    "BF16_BF16_BF16": jnp.bfloat16,
    "F16_F16_F32": jnp.float16,
    "F16_F16_F16": jnp.float16,
}


def checked_arrays(
    q: Any, k: Any, v: Any, *, paged: bool = False
) -> tuple[jax.Array, jax.Array, jax.Array]:
    k_name, v_name = ("k_pages", "v_pages") if paged else ("k", "v")
    q, k, v = (
        typed_array(x, name, jnp.floating)
        for x, name in zip((q, k, v), ("q", k_name, v_name), strict=True)
    )
    if q.dtype not in _DTYPES:
        raise ValueError(f"q must be bfloat16, float16, float32 or float64, got {q.dtype}")
    if q.ndim < 3 or (paged and q.ndim != 4):
        raise ValueError(f"q must have shape ({'B' if paged else '*B'}, T, H, D), got {q.shape}")
    for name, x in ((k_name, k), (v_name, v)):
        if x.dtype != q.dtype:
            raise ValueError(f"{name} must have q's dtype, {q.dtype}, got {x.dtype}")
    if (
        k.ndim != q.ndim
        or k.shape[-1] != q.shape[-1]
        or (not paged and k.shape[:-3] != q.shape[:-3])
    ):
        leading = ("pages", "page_size") if paged else (*map(str, q.shape[:-3]), "S")
        raise ValueError(
            f"{k_name} must have shape ({', '.join(leading)}, Hkv, {q.shape[-1]}) to match q {q.shape}, got {k.shape}"
        )
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"{v_name} must match {k_name} {k.shape} on all axes but the last, got {v.shape}"
        )
    heads, kv_heads = q.shape[-2], k.shape[-2]
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(f"q's heads must be a multiple of {k_name}'s, got {heads} and {kv_heads}")
    if any(isinstance(n, int) and n >= INDEX_LIMIT for n in (q.shape[-3], k.shape[-3])):
        raise ValueError(
            f"q and {k_name} must have fewer than {INDEX_LIMIT:,} tokens, got {q.shape} and {k.shape}"
        )
    return q, k, v


def warn_if_restarting(q_positions: Any) -> None:
    """For self-attention whose keys have no positions. Traced positions cannot be checked."""
    if q_positions is None or not is_known(q_positions):
        return
    positions = np.atleast_1d(q_positions)
    if (positions[..., 1:] < positions[..., :-1]).any():
        backends.warn(
            "q_positions restart, but the keys count 0, 1, 2, ... as kv_positions was not given; "
            "for packed documents, pass the same array as kv_positions"
        )


def unless_positions_overflow(results: Sequence[jax.Array], **given: Any) -> Sequence[jax.Array]:
    """Positions are int32.

    Others raise, or if they are traced make their sequence's output and lse NaN.
    """
    for name, value in given.items():
        if value is None or (isinstance(value, jax.Array) and np.can_cast(value.dtype, np.int32)):
            continue
        if not is_known(value):
            (out, lse), wide = results, jnp.array(value, ndmin=results[1].ndim - 1)
            fits = (wide == saturated(wide).astype(wide.dtype)).all(-1)[..., None, None]
            results = jnp.where(fits[..., None], out, jnp.nan), jnp.where(fits, lse, jnp.nan)
        elif (large := beyond_int32(value)) is not None:
            raise ValueError(
                f"{name} must fit in int32, got {large}: index wider values in a mask or score function"
            )
    return results


def is_highest(precision: Any) -> bool:
    """For a precision that `working_dtype` has taken."""
    if isinstance(precision, tuple | list):
        return all(map(is_highest, precision))
    return getattr(precision, "name", precision) in ("highest", "float32", "HIGHEST", "F32_F32_F32")


def working_dtype(dtype: Any, precision: Any) -> tuple[Any, Any]:
    """The dtype in which to multiply, and the precision for XLA's products in it."""
    name = precision.name if isinstance(precision, lax.DotAlgorithmPreset) else precision
    if isinstance(name, str) and name in _NARROWING:
        return jnp.dtype(_NARROWING[name]) if dtype == jnp.float32 else dtype, None
    try:
        jax.eval_shape(lambda: lax.dot(jnp.ones(1), jnp.ones(1), precision=precision))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"precision must be None, a lax.Precision or a dot algorithm, got {precision!r}"
        ) from error
    if dtype.itemsize == 2:
        return dtype, None
    # Left to itself, XLA rounds float32 to 16 bits on a TPU.
    by_default = precision is None and jax.config.jax_default_matmul_precision is None  # type: ignore[attr-defined]
    return dtype, lax.Precision.HIGH if by_default and jax.default_backend() == "tpu" else precision


@dataclasses.dataclass(frozen=True, kw_only=True)
class Keywords:
    """What the user asked for, as `attention` documents it."""

    mask: Any = None
    bias: Any = None
    score: Any = None
    scale: Any = None
    soft_cap: Any = None
    sinks: Any = None
    variant: Variant | None = None
    q_positions: Any = None
    kv_positions: Any = None
    dropout_rate: float = 0.0
    dropout_key: Any = None
    dropout_broadcast: bool = False
    # What `ix.q` and `ix.kv` are, where the arrays are only part of the sequence.
    q_indices: Any = None
    kv_indices: Any = None
    # The keys are one of this many equal parts, all of which a bias or a boolean mask spans.
    key_shards: int = 1

    def hooks(self) -> Variant:
        if self.variant is not None and not isinstance(self.variant, Variant):
            raise TypeError(f"variant must be a Variant, got {type(self.variant).__name__}")
        own = Variant(
            logits_transform=None if self.score is None else as_score(self.score),
            logits_mask=None if self.mask is None else as_mask(self.mask),
            soft_cap=self.soft_cap,
        )
        return own if self.variant is None else self.variant & own


def transformed_queries(q: jax.Array, hooks: Variant) -> jax.Array:
    if hooks.query_transform is None:
        return q
    transformed = jnp.asarray(hooks.query_transform(q))
    if transformed.shape != q.shape:
        raise ValueError(f"query_transform must keep q's shape {q.shape}, got {transformed.shape}")
    return transformed.astype(q.dtype)


def state(
    keywords: Keywords, q: jax.Array, key_length: int, kv_heads: int
) -> tuple[Rules, list[jax.Array]]:
    """The rules, and the inputs that go with them: any sinks, and then the programs' operands."""
    hooks, dtype = keywords.hooks(), arithmetic_dtype(q.dtype)
    *batch_shape, length, heads, width = q.shape
    sizes = (*batch_shape, heads, length, key_length)
    rules, score = _logits(keywords, hooks, max(width, 1) ** -0.5)
    rate = _checked_rate(keywords.dropout_rate)
    survivors = (
        dropout.survivors(rate, keywords.dropout_key, q.shape[:-3], keywords.dropout_broadcast)
        if rate
        else None
    )

    splitter = _Splitter(keywords, sizes, heads // kv_heads if heads else 1)
    inputs = (
        []
        if keywords.sinks is None
        else [reals(keywords.sinks, "sinks", "head").aligned(sizes)[..., 0, 0].astype(dtype)]
    )
    programs = []
    for formula, values, name in (
        (score, [dtype], "score"),
        (hooks.logits_mask, [], "mask"),
        (survivors, [], "dropout"),
    ):
        program, operands = (None, []) if formula is None else splitter.split(formula, values, name)
        programs.append(program)
        inputs += operands
    mask = hooks.logits_mask
    return dataclasses.replace(
        rules,
        score=programs[0],
        mask=programs[1],
        dropout=programs[2],
        dropout_gain=1 / (1 - rate) if rate < 1 else 0.0,
        pads=(mask is not None and mask.pads("q"), mask is not None and mask.pads("kv")),
        has_sinks=keywords.sinks is not None,
    ), inputs


def _checked_rate(rate: Any) -> float:
    if isinstance(rate, jax.core.Tracer):
        raise TypeError("dropout_rate must be known when tracing: make it a static argument")
    if not 0 <= known_scalar(rate, "dropout_rate") <= 1:
        raise ValueError(f"dropout_rate must be between 0 and 1, got {rate}")
    return float(rate)


def _logits(keywords: Keywords, hooks: Variant, default_scale: float) -> tuple[Rules, Score | None]:
    """Folds into the softmax's factor what can be: a positive scale that is known now, or the cap over it."""
    scale = default_scale if keywords.scale is None else known_scalar(keywords.scale, "scale")
    cap = None if hooks.soft_cap is None else known_scalar(hooks.soft_cap, "soft_cap")
    foldable = isinstance(scale, float) and 1e-30 < scale < 1e30
    slope = scale if foldable else default_scale
    if foldable and keywords.bias is None and hooks.logits_transform is None:
        if cap is None:
            return Rules(factor=scale, slope=slope), None
        if isinstance(cap, float):
            return Rules(factor=cap, slope=slope), Score.of(_squashed, scale / cap)
    scalars = [
        x if x is None or isinstance(x, numbers.Real) else reals(x, "scale", "nothing")
        for x in (scale, cap)
    ]
    bias = None if keywords.bias is None else reals(keywords.bias, "bias", "all")
    return Rules(factor=1.0, slope=slope, bounded_logits=False), Score.of(
        _logit, *scalars, bias, hooks.logits_transform
    )


def _squashed(product: Any, ix: Indices, slope: float) -> Any:
    return _tanh(product * slope)


def _logit(
    product: Any, ix: Indices, scale: Any, cap: Any, bias: Any, transform: Callable[..., Any] | None
) -> Any:
    scale, cap, bias = (
        x if x is None else jnp.asarray(x, product.dtype) for x in (scale, cap, bias)
    )
    logit = product * scale if cap is None else cap * _tanh(product * (scale / cap))
    logit = logit if bias is None else logit + bias
    return logit if transform is None else transform(logit, ix)


@jax.custom_jvp
def _tanh(x: jax.Array) -> jax.Array:
    """One instruction in a kernel, and its derivative needs no second one."""
    return registers.tanh(x)


@_tanh.defjvp
def _tanh_jvp(primals: Any, tangents: Any) -> Any:
    y = _tanh(*primals)
    return y, tangents[0] * (1 - y * y)


class _Splitter:
    """Traces formulas with the call's `ix`."""

    def __init__(self, keywords: Keywords, sizes: tuple[int, ...], group: int) -> None:
        self.sizes, self.group, self.key_shards = sizes, group, keywords.key_shards
        places = {
            name: integers(value, name, "q" if name.startswith("q") else "kv").aligned(sizes)
            for name in ("q_indices", "kv_indices", "q_positions", "kv_positions")
            if (value := getattr(keywords, name)) is not None
        }
        self.names, self.places = list(places), list(places.values())

    def indices(self, index: Sequence[Any], elements: Iterator[Any]) -> Indices:
        *batch, head, q, kv = index
        given = dict(zip(self.names, elements, strict=False))
        q, kv = given.get("q_indices", q), given.get("kv_indices", kv)
        q_pos = given.get("q_positions", q if self.sizes[-2] == self.sizes[-1] else None)
        return Indices(
            tuple(batch),
            head,
            lax.div(head, jnp.int32(self.group)),
            q,
            kv,
            given.get("kv_positions", kv),
            q_pos,
        )

    def aligned(self, parameter: Parameter) -> jax.Array:
        spans = parameter.along == "all" and parameter.array.shape[-2:] != (1, self.sizes[-1])
        return parameter.aligned(
            (*self.sizes[:-1], self.sizes[-1] * self.key_shards) if spans else self.sizes
        )

    def split(
        self, formula: Formula, values: Sequence[Any], name: str
    ) -> tuple[callbacks.Program, list[jax.Array]]:
        def on_scalars(*args: Any) -> Any:
            elements = iter(args[len(values) + 1 :])
            ix = self.indices(args[len(values)], elements)
            return formula.given(elements)(*args[: len(values)], ix)

        parameters: list[Parameter] = list(formula.parameters())
        arrays = [*self.places, *map(self.aligned, parameters)]
        q, kv = len(self.sizes) - 2, len(self.sizes) - 1
        extents = (
            [length * self.key_shards for length in self.sizes[-2:]] if self.key_shards > 1 else []
        )
        return callbacks.split(
            on_scalars,
            values,
            self.sizes,
            arrays=arrays,
            extents=extents,
            native=(q, kv),
            sides=([q], [kv]),
            name=name,
        )
