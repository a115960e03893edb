"""OpenAI's GPT-2 (MIT licence) in plain JAX, on tilemax. The first use downloads 550 MB."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from huggingface_hub import hf_hub_download

import tilemax

REPOSITORY = "openai-community/gpt2"
LAYERS, HEADS = 12, 12
_PARTS = "ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"

causal_attention = functools.partial(tilemax.attention, mask=tilemax.masks.causal())


def load_tokenizer():
    return tokenizers.Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def load_weights(dtype):
    """Each part is a weight and a bias. Those of the layers are stacked, for `scan`."""
    tensors = safetensors.numpy.load_file(hf_hub_download(REPOSITORY, "model.safetensors"))

    def stacked(name):
        return np.stack([tensors[f"h.{i}.{name}"] for i in range(LAYERS)], dtype=dtype)

    weights = {
        "tokens": tensors["wte.weight"],
        "positions": tensors["wpe.weight"],
        "layers": {x: (stacked(f"{x}.weight"), stacked(f"{x}.bias")) for x in _PARTS},
        "norm": (tensors["ln_f.weight"], tensors["ln_f.bias"]),
    }
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), weights)


def _norm(x, weight, bias):
    standard = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5).astype(x.dtype)
    return standard * weight[None, None] + bias[None, None]


def _linear(x, weight, bias):
    return x @ weight + bias[None, None]


def loss(weights, tokens, attention=causal_attention):
    """The mean surprisal of `(batch, length)` tokens, each given those before it."""

    def layer(x, parts):
        qkv = _linear(_norm(x, *parts["ln_1"]), *parts["attn.c_attn"])
        q, k, v = jnp.unstack(qkv.reshape(*x.shape[:2], 3, HEADS, -1), axis=2)
        x += _linear(attention(q, k, v).reshape(x.shape), *parts["attn.c_proj"])
        hidden = jax.nn.gelu(_linear(_norm(x, *parts["ln_2"]), *parts["mlp.c_fc"]))
        return x + _linear(hidden, *parts["mlp.c_proj"]), None

    inputs, labels = tokens[:, :-1], tokens[:, 1:]
    x = weights["tokens"][inputs] + weights["positions"][None, : inputs.shape[1]]
    x = _norm(jax.lax.scan(layer, x, weights["layers"])[0], *weights["norm"])
    return tilemax.cross_entropy(x @ weights["tokens"].T, labels).mean()
