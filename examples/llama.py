"""A language model of the Llama family in Flax nnx, which the other examples share."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

import tilemax
from tilemax import layers


@dataclasses.dataclass(frozen=True)
class Config:
    """The sizes, named as in a Hugging Face `config.json`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rope_theta: float = 10000.0
    rms_norm_eps: float = 1e-5


class Block(nnx.Module):
    def __init__(self, config, attention_fn, **options):
        width, inner = config.hidden_size, config.intermediate_size
        self.attention_norm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, **options)
        self.attention = layers.MultiHeadAttention(
            config.num_attention_heads,
            width,
            num_kv_heads=config.num_key_value_heads,
            rope=config.rope_theta,
            attention_fn=attention_fn,
            use_bias=False,
            decode=False,
            **options,
        )
        self.mlp_norm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, **options)
        self.gate = nnx.Linear(width, inner, use_bias=False, **options)
        self.up = nnx.Linear(width, inner, use_bias=False, **options)
        self.down = nnx.Linear(inner, width, use_bias=False, **options)

    def __call__(self, x, **attention_options):
        x += self.attention(self.attention_norm(x), is_causal=True, **attention_options)
        y = self.mlp_norm(x)
        return x + self.down(jax.nn.silu(self.gate(y)) * self.up(y))


class Llama(nnx.Module):
    """With `attention_fn=nnx.dot_product_attention`, the same model runs on `jax.nn`."""

    def __init__(
        self, config, *, dtype, param_dtype=jnp.float32, attention_fn=layers.attention_fn, rngs
    ):
        self.dtype, width = dtype, config.hidden_size
        dtypes = dict(dtype=dtype, param_dtype=param_dtype)
        self.embed = nnx.Embed(config.vocab_size, width, rngs=rngs, **dtypes)
        # The blocks' parameters are stacked, so that one block is compiled and scanned over them.
        keys = jax.random.split(rngs.params(), config.num_hidden_layers)
        stacked = nnx.vmap(lambda key: Block(config, attention_fn, rngs=nnx.Rngs(key), **dtypes))
        self.blocks = stacked(keys)
        self.norm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs, **dtypes)

    def __call__(self, tokens, **attention_options):
        """The last hidden states, `(B, T, hidden_size)`."""
        if attention_options.get("decode", self.blocks.attention.decode):
            return self.norm(self._decode(self.embed(tokens), **attention_options))

        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def through(x, block):
            return block(x, **attention_options)

        return self.norm(through(self.embed(tokens), self.blocks))

    def _decode(self, x, **attention_options):
        """A scan over the blocks would slice each one's cache out of a stack, and stack it anew.

        This loop carries the whole stack instead, and each block reads and writes its part there.
        """
        graph, caches, weights = nnx.split(self.blocks, nnx.Cache, ...)

        def layer(i, carry):
            x, caches = carry
            block = nnx.merge(graph, caches, jax.tree.map(lambda stack: stack[i], weights))
            return block(x, cache_layer=i, **attention_options), nnx.state(block, nnx.Cache)

        x, caches = jax.lax.fori_loop(0, len(jax.tree.leaves(weights)[0]), layer, (x, caches))
        nnx.update(self.blocks, caches)
        return x

    def logits(self, hidden):
        return self.embed.attend(hidden)

    def losses(self, hidden, labels, where=None):
        """Each label's cross-entropy. The logits are never stored."""
        weight = self.embed.embedding[...].astype(self.dtype)
        return tilemax.linear_cross_entropy(hidden, weight, labels, vocab_axis=0, where=where)

    def init_cache(self, batch, capacity):
        @nnx.vmap
        def for_each(block):
            block.attention.init_cache((batch, capacity, self.embed.features), self.dtype)
            # A length for each sequence.
            block.attention.cache_index.set_value(jnp.zeros(batch, jnp.int32))

        for_each(self.blocks)
