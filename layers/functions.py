"""`attention` behind the signature that Flax's modules call."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from flax.nnx.nn import dtypes
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from tilemax import Backend, Indices, Variant, attention, masks
from tilemax.kernels.attention.jax_nn import fill_blind_rows
from tilemax.kernels.attention.masking.masks import MaskLike
from tilemax.kernels.attention.masking.scores import ScoreLike
from tilemax.kernels.checks import typed_array
from tilemax.kernels.dispatch.backends import use_backend
from tilemax.layers import dense


@contextlib.contextmanager
def _with_a_remedy_for_missing_positions() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if str(error).startswith("q_positions is required"):
            error.add_note(
                "In Flax, give the call input_positions, "
                "or decode with the modules in tilemax.layers."
            )
        raise


@dataclasses.dataclass(frozen=True, eq=False)
class AttentionFunction:
    """An `attention_fn`. Its fields are what Flax's arguments cannot say."""

    variant: Variant = dataclasses.field(default_factory=Variant)
    scale: ArrayLike | None = None
    backend: Backend | None = None
    # Our modules set the rest, call by call.
    sinks: jax.Array | None = None
    slots: jax.Array | None = None  # Where the queries lie in the cache.
    live_q: jax.Array | None = None
    live_kv: jax.Array | None = None

    # linen passes only the keywords that are named here.
    @_with_a_remedy_for_missing_positions()
    def __call__(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        bias: ArrayLike | None = None,
        mask: MaskLike | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: jax.Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        precision: PrecisionLike = None,
        module: nnx.Module | linen.Module | None = None,
        *,
        is_causal: bool = False,
        input_positions: ArrayLike | None = None,
        promote_dtype: Callable[..., tuple[jax.Array, ...]] = dtypes.promote_dtype,
        force_fp32_for_softmax: bool = False,
        qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
        attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    ) -> jax.Array:
        """`tilemax.attention` as the `attention_fn` of Flax's nnx and linen modules.

        Args:
            query, key, value: `(*B, T, H, D)`, `(*B, S, Hkv, D)` and `(*B, S, Hkv, Dv)`.
            bias: Added to the logits, broadcast to `(*B, H, T, S)`.
            mask: An array broadcast likewise, in which zero hides, or a mask object.
            broadcast_dropout, dropout_rng, dropout_rate, deterministic: As in Flax. The random
                pattern differs from Flax's.
            dtype, precision, is_causal, promote_dtype, force_fp32_for_softmax: As in Flax.
            input_positions: `(*B, T)` or `(T,)`, for masks and scores that read positions.
            module, qk_attn_weights_einsum, attn_weights_value_einsum: With any of these Flax's own
                function runs, and stores every logit.

        Returns:
            `(*B, T, H, Dv)`.

        Example:
            >>> from flax import nnx
            >>> from tilemax import layers
            >>> options = dict(attention_fn=layers.attention_fn, decode=False, rngs=nnx.Rngs(0))
            >>> nnx.MultiHeadAttention(2, 8, **options)(jnp.ones((1, 3, 8)), is_causal=True).shape
            (1, 3, 8)
        """
        q, k, v = promote_dtype((query, key, value), dtype=dtype)
        dropout_rate = 0.0 if deterministic else dropout_rate
        if dropout_rate and dropout_rng is None:
            raise ValueError(
                "dropout_rng is required when dropout_rate is above 0 and deterministic is False"
            )
        logits = self.logit_options(q, k, mask, bias, input_positions, is_causal)

        if module is not None or qk_attn_weights_einsum or attn_weights_value_einsum:
            flax_function: Callable[..., jax.Array] = nnx.dot_product_attention
            options: dict[str, object] = dict(
                broadcast_dropout=broadcast_dropout,
                dropout_rng=dropout_rng,
                dropout_rate=dropout_rate,
                precision=precision,
                module=module,
            )
            if not isinstance(module, nnx.Module):
                flax_function = linen.dot_product_attention
                options.update(
                    force_fp32_for_softmax=force_fp32_for_softmax,
                    qk_attn_weights_einsum=qk_attn_weights_einsum,
                    attn_weights_value_einsum=attn_weights_value_einsum,
                )
            return dense.attend(flax_function, q, k, v, logits, self.sinks, **options)

        # Flax hides keys with a finite logit, so a row that sees none weighs them all alike, unless
        # a sink takes it.
        blind_rows = logits["mask"] is not None and self.sinks is None and k.shape[-3] > 0
        out = attention(
            q,
            k,
            v,
            **logits,
            sinks=self.sinks,
            dropout_rate=dropout_rate,
            dropout_key=dropout_rng if dropout_rate else None,
            dropout_broadcast=broadcast_dropout,
            precision=precision,
            return_lse=blind_rows,
            backend=self.backend,
        )
        if blind_rows:
            out, lse = out[0], jax.lax.stop_gradient(out[1])
            out = fill_blind_rows(out, lse, v, self.live_q, self.live_kv, counts_padding=False)
        return out.astype(jnp.float32) if force_fp32_for_softmax and out.dtype.itemsize < 4 else out

    def logit_options(
        self,
        q: jax.Array,
        k: jax.Array,
        mask: MaskLike | None,
        bias: ArrayLike | None,
        positions: ArrayLike | None,
        is_causal: bool,
    ) -> dense.LogitOptions:
        rules: list[MaskLike] = [_causal_by_index] if is_causal else []
        if callable(mask):
            rules.append(mask)
        if self.live_q is not None or self.live_kv is not None:
            rules.append(masks.valid(q=self.live_q, kv=self.live_kv))
        if self.slots is not None:
            rules.append(masks.causal())
        given = None if positions is None else checked_positions(positions, q)
        of_keys = given if self.slots is None else jnp.arange(k.shape[-3])
        return dense.LogitOptions(
            mask=None if mask is None or callable(mask) else jnp.array(mask, bool, ndmin=q.ndim),
            bias=None if bias is None else jnp.array(bias, ndmin=q.ndim),
            scale=self.scale,
            variant=compose(self.variant, *(Variant(logits_mask=rule) for rule in rules)),
            q_positions=given if self.slots is None else self.slots,
            kv_positions=of_keys if q.shape[:-2] == k.shape[:-2] else None,
        )


def as_ours(function: Callable[..., jax.Array]) -> tuple[AttentionFunction | None, dict[str, Any]]:
    """Our function and the keywords bound to it: Flax's users pass a bias by `partial`."""
    keywords = {}
    if isinstance(function, functools.partial) and not function.args:
        keywords, function = function.keywords, function.func
    return (function, keywords) if isinstance(function, AttentionFunction) else (None, {})


def checked_positions(positions: ArrayLike, q: jax.Array) -> jax.Array:
    array = typed_array(positions, "input_positions", jnp.integer)
    if array.shape not in (q.shape[:-2], q.shape[-3:-2], (1,) * (q.ndim - 3) + q.shape[-3:-2]):
        raise ValueError(
            f"input_positions must have shape {q.shape[:-2]} or {q.shape[-3:-2]}, got {array.shape}"
        )
    return array


def _causal_by_index(ix: Indices) -> jax.Array:
    """Flax's `is_causal` starts from the top left, whatever the lengths and positions."""
    return ix.kv <= ix.q


def make_attention_fn(
    *,
    mask: MaskLike | None = None,
    score: ScoreLike | None = None,
    scale: ArrayLike | None = None,
    soft_cap: ArrayLike | None = None,
    variant: Variant | None = None,
    backend: Backend | None = None,
) -> Callable[..., jax.Array]:
    """A function for `attention_fn=` in Flax's own nnx and linen modules.

    Flax does not tell the function where a decoded token lies. So to decode with a mask or score
    that reads positions, pass nnx's `input_positions` or use this package's modules.

    Args:
        mask: As for `tilemax.attention`. It is ANDed with the one that Flax passes.
        score, scale, soft_cap, variant, backend: As for `tilemax.attention`.

    Returns:
        A function that is called like `attention_fn`, and gives `(*B, T, H, Dv)`.

    Example:
        >>> from tilemax import layers
        >>> local = layers.make_attention_fn(mask=masks.causal(window_size=2))
        >>> q, v = jnp.zeros((3, 1, 8)), jnp.array([2.0, 4.0, 6.0]).reshape(3, 1, 1)
        >>> local(q, q, v).ravel().tolist()
        [2.0, 3.0, 5.0]
    """
    use_backend(backend)  # Refuses an unknown name now, not at the first call.
    own = Variant(logits_mask=mask, logits_transform=score, soft_cap=soft_cap)
    return AttentionFunction(compose(variant, own), scale, backend)


def compose(*variants: Variant | None) -> Variant:
    composed = Variant()
    for variant in variants:
        composed = composed if variant is None else composed & variant
    return composed


attention_fn = make_attention_fn()
