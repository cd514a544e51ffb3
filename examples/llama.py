"""Predicts the next word with SmolLM2: python -m examples.llama "The capital of France is"

It is a Llama-style model, so one call adds attention's output and normalises for the feed-forward.
The weights come from Hugging Face (270 MB). Needs the "llama" extra.
"""

import argparse
import sys
from collections.abc import Mapping

import huggingface_hub
import jax
import jax.numpy as jnp
import safetensors.flax
import tokenizers
from jax import Array

from jax_deepnorm import deep_norm, rms_norm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, HEAD_WIDTH, POSITIONS, ROPE_BASE = 30, 64, 8192, 1e5
EPSILON = 1e-5

Weights = Mapping[str, Array]  # By their names in the checkpoint.


def rotated(heads: Array) -> Array:
    frequencies = ROPE_BASE ** -jnp.linspace(0, 1, HEAD_WIDTH // 2, endpoint=False)
    angles = jnp.arange(len(heads))[:, None, None] * frequencies
    (a, b), cos, sin = jnp.split(heads, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def attention(weights: Weights, name: str, y: Array) -> Array:
    q, k, v = (
        jnp.inner(y, weights[f"{name}.{part}_proj.weight"]).reshape(len(y), -1, HEAD_WIDTH)
        for part in "qkv"
    )
    mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
    return jnp.inner(mixed.reshape(y.shape), weights[f"{name}.o_proj.weight"])


def feed_forward(weights: Weights, name: str, y: Array) -> Array:
    gate, up = (jnp.inner(y, weights[f"{name}.{part}_proj.weight"]) for part in ("gate", "up"))
    return jnp.inner(jax.nn.silu(gate) * up, weights[f"{name}.down_proj.weight"])


def layer(weights: Weights, name: str, h: Array) -> Array:
    y = rms_norm(h, weights[f"{name}.input_layernorm.weight"], epsilon=EPSILON)
    gx = attention(weights, f"{name}.self_attn", y)
    gamma = weights[f"{name}.post_attention_layernorm.weight"]
    y, h = deep_norm(h, gx, gamma, alpha=1, epsilon=EPSILON, norm="rms", return_sum=True)
    return h + feed_forward(weights, f"{name}.mlp", y)


def logits(weights: Weights, tokens: Array) -> Array:
    """For each position of one unpadded text."""
    embedding = weights["model.embed_tokens.weight"]
    h = embedding[tokens]
    for index in range(LAYERS):
        h = layer(weights, f"model.layers.{index}", h)
    return jnp.inner(rms_norm(h, weights["model.norm.weight"], epsilon=EPSILON), embedding)


def load_weights() -> Weights:
    stored = safetensors.flax.load_file(huggingface_hub.hf_hub_download(MODEL, "model.safetensors"))
    return {name: array.astype(jnp.float32) for name, array in stored.items()}


def load_tokenizer() -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(MODEL, "tokenizer.json"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.llama", description=__doc__)
    parser.add_argument("text", nargs="?", default="The capital of France is")
    text, tokenizer = parser.parse_args().text, load_tokenizer()
    tokens = tokenizer.encode(text).ids
    if not 1 <= len(tokens) <= POSITIONS:
        sys.exit(f"error: the text must have 1 to {POSITIONS} tokens, and has {len(tokens)}")

    last = jax.jit(logits)(load_weights(), jnp.array(tokens))[-1]
    for probability, token in zip(*jax.lax.top_k(jax.nn.softmax(last), 3), strict=True):
        print(f"{probability:6.1%}  {text}{tokenizer.decode([token], skip_special_tokens=False)}")


if __name__ == "__main__":
    main()
