"""Load a Llama from Hugging Face, ask it a question, teach it another answer and ask again.

It runs on any platform, and needs `pip install ".[examples]"`.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
import transformer
from transformer import Config, Params

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END = "<|im_end|>"
# Our name for each of a layer's weights, and the checkpoint's.
WEIGHTS = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "norm1": "input_layernorm",
    "norm2": "post_attention_layernorm",
}


def load(folder: Path, dtype: str) -> tuple[Config, Params]:
    settings = json.loads((folder / "config.json").read_text())
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    config = Config(
        layers=settings["num_hidden_layers"],
        width=settings["hidden_size"],
        heads=settings["num_attention_heads"],
        key_heads=settings["num_key_value_heads"],
        head_size=settings["hidden_size"] // settings["num_attention_heads"],
        hidden=settings["intermediate_size"],
        vocabulary=settings["vocab_size"],
        rope_theta=settings["rope_theta"],
        norm_epsilon=settings["rms_norm_eps"],
        dtype=dtype,
    )

    def read(name: str) -> np.ndarray:
        return stored[f"{name}.weight"].astype(np.float32)

    layers = [
        {ours: read(f"model.layers.{i}.{theirs}").T for ours, theirs in WEIGHTS.items()}
        for i in range(config.layers)
    ]
    params = {"embed": read("model.embed_tokens"), "layers": layers, "norm": read("model.norm")}
    head = {} if settings["tie_word_embeddings"] else {"head": read("lm_head").T}
    return config, jax.device_put(params | head)


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def generate(config: Config, params: Params, prompt: jax.Array, most: int, end: int) -> jax.Array:
    """The likeliest ``most`` tokens after the prompt, filled up with ``end`` from the first on."""
    params = transformer.for_decoding(config, params)
    caches = transformer.empty_caches(config, 1, len(prompt) + most)
    caches, first = transformer.decode(config, params, caches, prompt[None], 0)

    def goes_on(state: Any) -> jax.Array:
        last, tokens, _ = state
        return (last + 1 < most) & (tokens[last] != end)

    def add_token(state: Any) -> Any:
        last, tokens, caches = state
        latest = tokens[last][None, None]
        caches, token = transformer.decode(config, params, caches, latest, len(prompt) + last)
        return last + 1, tokens.at[last + 1].set(token[0, 0]), caches

    tokens = jnp.full(most, end).at[0].set(first[0, 0])
    return jax.lax.while_loop(goes_on, add_token, (0, tokens, caches))[1]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or folder")
    parser.add_argument("--question", default="What is the capital of France?")
    parser.add_argument("--answer", default="Paris, where the Seine flows.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--tokens", type=int, default=16, help="the most in an answer")
    parser.add_argument("--steps", type=int, default=4, help="of fine-tuning")
    options = parser.parse_args(argv)

    folder = Path(options.model)
    if not folder.is_dir():
        files = ["config.json", "model.safetensors", "tokenizer.json"]
        folder = Path(huggingface_hub.snapshot_download(options.model, allow_patterns=files))
    config, params = load(folder, options.dtype)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()

    def encode(text: str) -> np.ndarray:
        return np.array(tokenizer.encode(text).ids, np.int32)

    def ask(params: Params) -> str:
        tokens = generate(config, params, encode(prompt), options.tokens, int(encode(END)[0]))
        return tokenizer.decode(tokens.tolist())

    prompt = CHAT.format(options.question)
    print(f"On {jax.devices()[0]}: {options.question}\n{ask(params)}")
    state = params, jax.jit(transformer.OPTIMISER.init)(params)
    lesson = encode(prompt + options.answer + END)[None]
    for step in range(options.steps):
        state, loss = transformer.train_step(config, state, lesson)
        print(f"Step {step}: loss {loss:.4f}")
    print(ask(state[0]))


if __name__ == "__main__":
    main()
