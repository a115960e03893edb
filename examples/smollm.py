"""Loads Hugging Face's SmolLM2-135M-Instruct (Apache 2.0). The first use downloads 270 MB."""

import dataclasses
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from flax import nnx
from huggingface_hub import hf_hub_download

from examples.llama import Config, Llama

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_OF_TURN = "<|im_end|>"


def load_tokenizer():
    return tokenizers.Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def as_chat(question):
    return f"<|im_start|>user\n{question}{END_OF_TURN}\n<|im_start|>assistant\n"


def load_model(dtype, **options):
    settings = json.loads(pathlib.Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    config = Config(**{field.name: settings[field.name] for field in dataclasses.fields(Config)})
    tensors = safetensors.numpy.load_file(hf_hub_download(REPOSITORY, "model.safetensors"))

    def stacked(name):
        """PyTorch stores a matrix as (outputs, inputs), and Flax the other way round."""
        numbers = range(config.num_hidden_layers)
        return np.stack([tensors[f"model.layers.{i}.{name}.weight"].T for i in numbers])

    projections = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "o_proj"}
    weights = {
        "embed": {"embedding": tensors["model.embed_tokens.weight"]},
        "blocks": {
            "attention_norm": {"scale": stacked("input_layernorm")},
            "attention": {
                ours: {"kernel": stacked(f"self_attn.{theirs}")}
                for ours, theirs in projections.items()
            },
            "mlp_norm": {"scale": stacked("post_attention_layernorm")},
            **{name: {"kernel": stacked(f"mlp.{name}_proj")} for name in ("gate", "up", "down")},
        },
        "norm": {"scale": tensors["model.norm.weight"]},
    }
    options |= dict(dtype=dtype, param_dtype=dtype)
    model = nnx.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0), **options))
    shapes = nnx.to_pure_dict(nnx.state(model))
    fitted = jax.tree.map(lambda x, to: jnp.asarray(x.reshape(to.shape), dtype), weights, shapes)
    nnx.update(model, fitted)
    return model
