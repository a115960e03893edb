"""Compares sentences with all-MiniLM-L6-v2, a float32 BERT made of Flax's own modules.

The one mention of tilemax in the model is its `attention_fn`. The weights are Sentence
Transformers' (Apache 2.0), and the first use downloads 90 MB.
"""

import argparse
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from flax import nnx
from huggingface_hub import hf_hub_download

import tilemax
from tilemax import layers

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat is asleep on the sofa.",
    "The kitten has curled up on the couch, and is taking a long nap.",
    "Interest rates rose again.",
]


class Block(nnx.Module):
    def __init__(self, config, attention_fn, rngs):
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.attention = nnx.MultiHeadAttention(
            config["num_attention_heads"], width, attention_fn=attention_fn, decode=False, rngs=rngs
        )
        self.attention_norm = nnx.LayerNorm(width, epsilon=config["layer_norm_eps"], rngs=rngs)
        self.up = nnx.Linear(width, inner, rngs=rngs)
        self.down = nnx.Linear(inner, width, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, epsilon=config["layer_norm_eps"], rngs=rngs)

    def __call__(self, x, mask):
        x = self.attention_norm(x + self.attention(x, mask=mask[:, None, None, :]))
        return self.mlp_norm(x + self.down(jax.nn.gelu(self.up(x), approximate=False)))


class Encoder(nnx.Module):
    """With `attention_fn=nnx.dot_product_attention`, the same model runs on `jax.nn`."""

    def __init__(self, config, *, attention_fn=layers.attention_fn, rngs):
        width = config["hidden_size"]
        self.words = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.positions = nnx.Embed(config["max_position_embeddings"], width, rngs=rngs)
        self.types = nnx.Embed(config["type_vocab_size"], width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, epsilon=config["layer_norm_eps"], rngs=rngs)
        keys = jax.random.split(rngs.params(), config["num_hidden_layers"])
        self.blocks = nnx.vmap(lambda key: Block(config, attention_fn, nnx.Rngs(key)))(keys)

    def __call__(self, tokens, mask):
        """The last hidden states. `mask` is the tokenizer's: `(B, T)`, with 0 for padding."""
        positions = jnp.arange(tokens.shape[1])[None]
        x = self.words(tokens) + self.positions(positions) + self.types(jnp.zeros_like(tokens))

        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def through(x, block):
            return block(x, mask)

        return through(self.norm(x), self.blocks)


def pooled(hidden, mask):
    """A unit vector for each sentence, along the mean of its tokens."""
    total = hidden.sum(1, where=mask[..., None] != 0)
    return total / jnp.linalg.norm(total, axis=-1, keepdims=True)


def tokenize(sentences):
    """The tokens and their mask, padded to the longest sentence."""
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    rows = tokenizer.compile().encode_batch(list(sentences))
    tokens, mask = np.int32([x.ids for x in rows]), np.int32([x.attention_mask for x in rows])
    longest = mask.sum(1).max()
    return tokens[:, :longest], mask[:, :longest]


def load_model(**options):
    config = json.loads(pathlib.Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    tensors = safetensors.numpy.load_file(hf_hub_download(REPOSITORY, "model.safetensors"))

    def stacked(name, weight="kernel"):
        """PyTorch stores a matrix as (outputs, inputs), and Flax the other way round."""
        prefixes = [f"encoder.layer.{i}.{name}" for i in range(config["num_hidden_layers"])]
        return {
            ours: np.stack([tensors[f"{prefix}.{theirs}"].T for prefix in prefixes])
            for ours, theirs in ((weight, "weight"), ("bias", "bias"))
        }

    tables = {"words": "word", "positions": "position", "types": "token_type"}
    projections = {name: stacked(f"attention.self.{name}") for name in ("query", "key", "value")}
    weights = {
        **{
            ours: {"embedding": tensors[f"embeddings.{theirs}_embeddings.weight"]}
            for ours, theirs in tables.items()
        },
        "norm": {
            "scale": tensors["embeddings.LayerNorm.weight"],
            "bias": tensors["embeddings.LayerNorm.bias"],
        },
        "blocks": {
            "attention": {**projections, "out": stacked("attention.output.dense")},
            "attention_norm": stacked("attention.output.LayerNorm", "scale"),
            "up": stacked("intermediate.dense"),
            "down": stacked("output.dense"),
            "mlp_norm": stacked("output.LayerNorm", "scale"),
        },
    }
    model = nnx.eval_shape(lambda: Encoder(config, rngs=nnx.Rngs(0), **options))
    shapes = nnx.to_pure_dict(nnx.state(model))
    nnx.update(model, jax.tree.map(lambda x, to: jnp.asarray(x.reshape(to.shape)), weights, shapes))
    return model


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--backend", choices=["pallas", "interpret", "xla"])
    args = parser.parse_args(argv)

    tokens, mask = tokenize(args.sentences)
    embed = jax.jit(lambda model, tokens, mask: pooled(model(tokens, mask), mask))
    with tilemax.use_backend(args.backend):
        ours = np.asarray(embed(load_model(), tokens, mask))
    plain = np.asarray(embed(load_model(attention_fn=nnx.dot_product_attention), tokens, mask))
    for sentence, cosines in zip(args.sentences, ours @ ours.T, strict=True):
        print("".join(f"{cosine:7.3f}" for cosine in cosines), "", sentence)
    print(
        f"Largest distance from jax.nn's vector: {np.linalg.norm(ours - plain, axis=1).max():.1e}"
    )


if __name__ == "__main__":
    main()
