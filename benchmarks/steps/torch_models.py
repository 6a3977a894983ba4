"""The same models in PyTorch, written as its users would. Each function gives one step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.steps import workloads
from benchmarks.steps.workloads import BATCH, LSTM_STEPS

Step = Callable[[], Any]


def _training(model: nn.Module, loss: Callable[[], Tensor]) -> Step:
    optimiser = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=1e-4, foreach=True)

    def step() -> None:
        optimiser.zero_grad()
        loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimiser.step()

    return step


def _attend(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """From and to (batch, length, heads, size)."""
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return (
        functional.scaled_dot_product_attention(query, key, value, **options)
        .transpose(1, 2)
        .flatten(2)
    )


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU("tanh"), down)

    def forward(self, x: Tensor, cache: Tensor | None, position: int) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(2, (3 * self.heads, -1)).chunk(3, 2)
        if cache is not None:
            cache[0, :, position], cache[1, :, position] = key[:, 0], value[:, 0]
            key, value = cache[:, :, : position + 1]
        x = x + self.out(_attend(query, key, value, is_causal=cache is None))
        return x + self.mlp(x)


class _GPT(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, length: int, vocabulary: int) -> None:
        super().__init__()
        self.embed, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(_Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, caches: Tensor | None = None, position: int = 0) -> Tensor:
        places = torch.arange(position, position + tokens.shape[1], device=tokens.device)
        x = self.embed(tokens) + self.places(places)
        for i, block in enumerate(self.blocks):
            x = block(x, None if caches is None else caches[i], position)
        return functional.linear(self.norm(x), self.embed.weight)


def _next_token_step(model: nn.Module, length: int) -> Step:
    tokens, labels = torch.zeros(2, BATCH, length, dtype=torch.int64)
    return _training(
        model, lambda: functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
    )


def gpt(**sizes: int) -> Step:
    return _next_token_step(_GPT(**sizes), sizes["length"])


def decode(**sizes: int) -> Step:
    model, token = _GPT(**sizes), torch.zeros(1, 1, dtype=torch.int64)
    heads, length = sizes["heads"], sizes["length"]
    caches = torch.zeros(sizes["layers"], 2, 1, length, heads, sizes["width"] // heads)

    @torch.no_grad()
    def step() -> Tensor:
        scores, candidates = model(token, caches, length - 1)[:, 0].topk(5)
        return candidates.gather(1, (scores / 0.2).softmax(-1).multinomial(1))

    return step


class _Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        shapes = workloads.llama.initialise()
        layers = shapes.pop("layers")
        self.ends, *rest = (
            nn.ParameterDict({name: torch.randn(x.shape) for name, x in each.items()})
            for each in (shapes, *layers)
        )
        self.layers = nn.ModuleList(rest)
        self.turns = torch.randn(2, workloads.llama.LENGTH, 1, workloads.llama.SIZE)

    def _rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.turns[0] + torch.cat([-second, first], -1) * self.turns[1]

    def forward(self, tokens: Tensor) -> Tensor:
        sizes, x = workloads.llama, functional.embedding(tokens, self.ends["embed"])
        layer: Any
        for layer in self.layers:
            heads = functional.rms_norm(x, x.shape[-1:], layer["norms"][0]) @ layer["qkv"]
            counts = [sizes.HEADS, sizes.KEY_HEADS, sizes.KEY_HEADS]
            query, key, value = heads.unflatten(2, (-1, sizes.SIZE)).split(counts, 2)
            attended = _attend(
                self._rotate(query), self._rotate(key), value, is_causal=True, enable_gqa=True
            )
            x = x + attended @ layer["out"]
            gate, up = (
                functional.rms_norm(x, x.shape[-1:], layer["norms"][1]) @ layer["up"]
            ).chunk(2, -1)
            x = x + (functional.silu(gate) * up) @ layer["down"]
        return functional.rms_norm(x, x.shape[-1:], self.ends["norm"]) @ self.ends["head"]


def llama() -> Step:
    return _next_token_step(_Llama(), workloads.llama.LENGTH)


def resnet(width: int) -> Step:
    def layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs))

    stem = nn.Sequential(layer(3, width, 5), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    first = nn.Sequential(layer(width, width), nn.ReLU(), layer(width, width))
    second = nn.Sequential(layer(width, 2 * width, 3, 2), nn.ReLU(), layer(2 * width, 2 * width))
    shortcut, head = layer(width, 2 * width, 1, 2), nn.Linear(2 * width, 4)
    images, labels = torch.randn(BATCH, 3, 16, 16), torch.zeros(BATCH, dtype=torch.int64)

    def loss() -> Tensor:
        x = stem(images)
        x = (first(x) + x).relu()
        return functional.cross_entropy(head((second(x) + shortcut(x)).relu().mean((2, 3))), labels)

    return _training(nn.ModuleList([stem, first, second, shortcut, head]), loss)


def unet() -> Step:
    down, middle, merge = (nn.Conv2d(*each, 3, padding=1) for each in ((1, 8), (8, 16), (16, 8)))
    up, classify = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(8, 3, 1)
    images, labels = torch.randn(4, 1, 16, 16), torch.zeros(4, 16, 16, dtype=torch.int64)

    def loss() -> Tensor:
        fine = down(images).relu()
        coarse = middle(functional.max_pool2d(fine, 2)).relu()
        scores = classify(merge(torch.cat([fine, up(coarse)], 1)).relu())
        return functional.nll_loss(scores.log_softmax(1), labels)

    return _training(nn.ModuleList([down, middle, up, merge, classify]), loss)


def lstm() -> Step:
    cell, head, waves = nn.LSTMCell(1, 16), nn.Linear(16, 1), torch.randn(LSTM_STEPS + 1, BATCH, 1)

    def loss() -> Tensor:
        memory, forecasts = None, []
        for value in waves[:-1]:
            memory = cell(value, memory)
            forecasts.append(head(memory[0]))
        return functional.mse_loss(torch.stack(forecasts), waves[1:])

    return _training(nn.ModuleList([cell, head]), loss)
