"""Trains a small byte-level model on the paragraphs of Python's help, packed into rows."""

import argparse
import functools
import itertools
from pydoc_data.topics import topics
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import trange

import tilemax
from examples.llama import Config, Llama
from tilemax import masks

CONFIG = Config(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
)
PADDING = 0


class Rows(NamedTuple):
    tokens: np.ndarray
    labels: np.ndarray
    documents: np.ndarray  # Numbered from 1 in each row.
    positions: np.ndarray  # Counted from each document's start.


def pack(documents, length):
    """Fills one row after another.

    A document that does not fit starts the next row, and is cut to a row's length.
    """
    rows, used, numbers = [], length, None
    for document in documents:
        size = min(len(document) - 1, length)
        if used + size > length:
            rows.append(np.full((4, length), PADDING, np.int32))
            used, numbers = 0, itertools.count(1)
        fields = document[:size], document[1 : size + 1], [next(numbers)] * size, range(size)
        rows[-1][:, used : used + size] = fields
        used += size
    return Rows(*np.stack(rows, axis=1))


def token_losses(model, rows, reduction=None):
    # The model adds the causal mask. Tiles that pair two different documents are never visited.
    mask = masks.segments(rows.documents, pad_id=PADDING)
    hidden = model(rows.tokens, mask=mask, input_positions=rows.positions)
    embedding, counted = model.embed.embedding[...].astype(model.dtype), rows.documents != PADDING
    return tilemax.linear_cross_entropy(
        hidden, embedding, rows.labels, vocab_axis=0, where=counted, reduction=reduction
    )


@functools.partial(nnx.jit, donate_argnums=(0, 1))
def train_step(model, optimizer, rows):
    # Taking the mean afterwards would give the same, for one more matmul with the embedding.
    loss, gradients = nnx.value_and_grad(token_losses)(model, rows, reduction="mean")
    optimizer.update(model, gradients)
    return loss


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--backend", choices=["pallas", "interpret", "xla"])
    args = parser.parse_args(argv)
    if min(args.steps, args.batch, args.length) < 1:
        parser.error("--steps, --batch and --length must be positive")

    paragraphs = [" ".join(x.split()) for text in topics.values() for x in text.split("\n\n")]
    rows = pack([list(x.encode()) for x in paragraphs if len(x) > 20], args.length)
    model = Llama(CONFIG, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(5e-3, args.steps, 0.1)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)

    random, losses = np.random.default_rng(0), []
    with tilemax.use_backend(args.backend), trange(args.steps, unit="step") as progress:
        for _ in progress:
            chosen = random.integers(len(rows.tokens), size=args.batch)
            losses.append(float(train_step(model, optimizer, Rows(*(x[chosen] for x in rows)))))
            progress.set_postfix(loss=f"{losses[-1]:.3f}")
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f} nats per byte.")
    return losses


if __name__ == "__main__":
    main()
