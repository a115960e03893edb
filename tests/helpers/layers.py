"""One functional view of the four attention modules: nnx and linen, Flax's and ours."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from tests.helpers.attention import normal, typical_size
from tilemax import layers

FEATURES, HEADS, SIZE = 24, 4, 16
APIS = ["nnx", "linen"]
CLASSES = {
    ("nnx", "flax"): nnx.MultiHeadAttention,
    ("nnx", "ours"): layers.MultiHeadAttention,
    ("linen", "flax"): linen.MultiHeadDotProductAttention,
    ("linen", "ours"): layers.linen.MultiHeadDotProductAttention,
}


def inputs(length, batch=(2,), seed=0):
    return normal(np.float32, *batch, length, FEATURES, seed=seed)


def parameters(num_kv_heads=HEADS, normalize_qk=False, use_sinks=False, **_):
    """Nothing is zero or one, so that a parameter that is left out shows."""
    heads = {"query": HEADS, "key": num_kv_heads, "value": num_kv_heads}
    shapes = {name: {"kernel": (FEATURES, n, SIZE), "bias": (n, SIZE)} for name, n in heads.items()}
    shapes["out"] = {"kernel": (HEADS, SIZE, FEATURES), "bias": (FEATURES,)}
    if normalize_qk:
        shapes |= {"query_ln": {"scale": (SIZE,)}, "key_ln": {"scale": (SIZE,)}}
    if use_sinks:
        shapes["sinks"] = (HEADS,)
    seeds = iter(range(100))
    return jax.tree.map(
        lambda shape: normal(np.float32, *shape, seed=next(seeds)) / (4 if len(shape) > 1 else 1),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )


def empty_cache(capacity, batch=(2,), num_kv_heads=HEADS, dtype=np.float32, fill=0, **_):
    stored = np.full((*batch, capacity, num_kv_heads, SIZE), fill, dtype)
    return {"cached_key": stored, "cached_value": stored, "cache_index": np.int32(0)}


def build(api, maker="ours", **options):
    sizes = dict(num_heads=HEADS, qkv_features=HEADS * SIZE)
    if api == "nnx":
        sizes |= dict(in_features=FEATURES, decode=False, rngs=nnx.Rngs(0))
    return CLASSES[api, maker](**sizes | options)


@dataclasses.dataclass
class Layer:
    api: str
    maker: str
    options: dict

    def __call__(self, params, *args, cache=None, **call):
        """The output, then the new cache if one is given, or the weights if they are sown."""
        options = dict(decode=cache is not None, kernel_init=nnx.initializers.zeros)
        module = build(self.api, self.maker, **options, **self.options)
        if self.api == "linen":
            variables = {"params": params} if cache is None else {"params": params, "cache": cache}
            out, state = module.apply(variables, *args, mutable=["cache", "intermediates"], **call)
            state = {name: x for collection in state.values() for name, x in collection.items()}
        else:
            if cache is not None:
                module.init_cache((1, 1))
            nnx.update(module, jax.tree.map(jnp.asarray, params | (cache or {})))
            if "dropout_rng" in call:
                call["rngs"] = nnx.Rngs(dropout=call.pop("dropout_rng"))
            out, sown = nnx.capture(module, nnx.Intermediate)(*args, **call)
            state = nnx.to_pure_dict(sown) | nnx.to_pure_dict(nnx.state(module, nnx.Cache))
        if call.get("sow_weights"):
            return out, state["attention_weights"][0]
        return out if cache is None else (out, state)

    def jit(self, **call):
        return jax.jit(functools.partial(self, **call))


def layer(api, maker="ours", **options):
    return Layer(api, maker, options)


def decode(step, params, x, cache, pieces):
    """Feeds `x` to `step` in pieces of these lengths."""
    outs = []
    for piece in np.split(x, np.cumsum(pieces)[:-1], axis=-2):
        out, cache = step(params, piece, cache=cache)
        outs.append(out)
    return np.concatenate(outs, axis=-2), cache


def assert_same_gradients(ours, expected, tolerance=2e-5):
    """The key's bias has no effect, so its gradient is noise on the scale of the other leaves."""
    largest = max(np.abs(np.asarray(x, float)).max() for x in jax.tree.leaves(expected))
    assert jax.tree.structure(ours) == jax.tree.structure(expected)
    leaves = zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(expected), strict=True)
    for (path, x), y in leaves:
        x, y = np.asarray(x, float), np.asarray(y, float)
        name = jax.tree_util.keystr(path)
        scale = largest if name.endswith("['key']['bias']") else typical_size(y, spread=32)
        np.testing.assert_allclose(x, y, 0, tolerance * scale, equal_nan=False, err_msg=name)
