"""examples/smollm.py on a tiny random checkpoint, against a Llama in NumPy."""

import importlib
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from scipy import special

WIDTH, HEADS, KEY_HEADS, HIDDEN, VOCABULARY, THETA, EPSILON = 32, 4, 2, 48, 40, 100.0, 1e-2
SIZE = WIDTH // HEADS
LAYER = {
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KEY_HEADS * SIZE, WIDTH),
    "self_attn.v_proj": (KEY_HEADS * SIZE, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}


def write_checkpoint(folder, is_tied):
    shapes = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in LAYER.items()}
    shapes |= {"model.embed_tokens": (VOCABULARY, WIDTH), "model.norm": (WIDTH,)}
    shapes |= {} if is_tied else {"lm_head": (VOCABULARY, WIDTH)}
    random = np.random.default_rng(0)
    stored = {
        f"{name}.weight": random.normal(len(shape) == 1, 0.3, shape).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    settings = {
        "num_hidden_layers": 2,
        "hidden_size": WIDTH,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "intermediate_size": HIDDEN,
        "vocab_size": VOCABULARY,
        "rope_theta": THETA,
        "rms_norm_eps": EPSILON,
        "tie_word_embeddings": is_tied,
    }
    (folder / "config.json").write_text(json.dumps(settings))
    words = {str(number): number for number in range(VOCABULARY - 1)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    weights = {name.removesuffix(".weight"): np.float64(x) for name, x in stored.items()}
    return weights, tokenizer.compile()


def numpy_logits(weights, tokens):
    def normalise(x, weight):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + EPSILON) * weight

    def heads(x):
        split = x.reshape(len(x), -1, SIZE).swapaxes(0, 1)
        return np.repeat(split, HEADS // len(split), 0)

    def rotate(x):
        angles = np.outer(np.arange(len(tokens)), THETA ** (-np.arange(0, SIZE, 2) / SIZE))
        turned = (x[..., : SIZE // 2] + 1j * x[..., SIZE // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    x = weights["model.embed_tokens"][tokens]
    for i in range(2):
        q, k, v, out, gate, up, down, *norms = (weights[f"model.layers.{i}.{n}"].T for n in LAYER)
        query, key, value = (heads(normalise(x, norms[0]) @ w) for w in (q, k, v))
        scores = rotate(query) @ rotate(key).swapaxes(1, 2) / np.sqrt(SIZE)
        attended = special.softmax(np.where(np.tri(len(x)), scores, -np.inf), -1) @ value
        x = x + attended.swapaxes(0, 1).reshape(x.shape) @ out
        normal = normalise(x, norms[1])
        x = x + (normal @ gate * special.expit(normal @ gate) * (normal @ up)) @ down
    head = weights.get("lm_head", weights["model.embed_tokens"])
    return normalise(x, weights["model.norm"]) @ head.T


@pytest.mark.parametrize("is_tied", [True, pytest.param(False, marks=pytest.mark.long)])
def test_it_answers_as_numpy_does_and_learns(is_tied, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    smollm = importlib.import_module("smollm")
    weights, tokenizer = write_checkpoint(tmp_path, is_tied)
    smollm.main([f"--model={tmp_path}", "--question=3 1 4", "--answer=1 5", "--tokens=6"])
    heading, answer, *steps, _ = capsys.readouterr().out.splitlines()

    prompt, tokens = smollm.CHAT.format("3 1 4"), []
    while len(tokens) < 6 and VOCABULARY - 1 not in tokens:
        tokens.append(numpy_logits(weights, tokenizer.encode(prompt).ids + tokens)[-1].argmax())
    assert heading.startswith("On npu:0")
    assert len(set(tokens)) > 2 if is_tied else len(tokens) < 6  # the other ends its answer early
    assert answer == tokenizer.decode(tokens)

    lesson = tokenizer.encode(f"{prompt}1 5{smollm.END}").ids
    logs = special.log_softmax(numpy_logits(weights, lesson[:-1]), -1)
    losses = [float(line.split()[-1]) for line in steps]
    assert losses[0] == pytest.approx(-logs[range(len(logs)), lesson[1:]].mean(), abs=2e-4)
    assert losses == sorted(set(losses), reverse=True)
