"""The large models in PyTorch, for one device, as its users would write them for torch_npu."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.steps.large import CACHE_LENGTH, DECODING_BATCH, DROPOUT
from benchmarks.steps.workloads import BATCH

Step = Callable[[], Any]
Weights = dict[str, Any]
HALF = torch.bfloat16


class _Gather(torch.autograd.Function):
    """Stands for FSDP's two collectives, which take memory but are no launches."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, shards: int) -> Tensor:
        ctx.shape = shard.shape
        return shard.new_empty(shards * len(shard), *shard.shape[1:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0].new_empty(ctx.shape), None


def _shapes(config: Any) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
    """Those of the model's ends, and those of a layer."""
    width, hidden, size = config.width, config.hidden, config.head_size
    experts = (config.experts,) if config.experts else ()
    table = config.vocabulary, width
    layer = {
        "norm1": (width,),
        "norm2": (width,),
        "qkv": ((config.heads + 2 * config.key_heads) * size, width),
        "out": (width, config.heads * size),
        "up": (*experts, 2 * hidden, width),
        "down": (*experts, width, hidden),
    } | ({"router": (config.experts, width)} if experts else {})
    return {"embed": table, "norm": (width,), "head": table}, layer


def _project(x: Tensor, weight: Any) -> Tensor:
    rows, is_int8 = x.flatten(0, 1), isinstance(weight, tuple)
    product = torch._weight_int8pack_mm(rows, *weight) if is_int8 else rows @ weight.T
    return product.unflatten(0, x.shape[:2])


def _attend(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """The flash kernel by name, since the CPU's has no dropout."""
    arrays = (x.transpose(1, 2) for x in (query, key, value))
    attended = torch.ops.aten._scaled_dot_product_flash_attention(*arrays, **options)[0]
    return attended.transpose(1, 2).flatten(2)


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * turns[0] + torch.cat([-second, first], -1) * turns[1]


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def _experts(config: Any, layer: Weights, x: Tensor) -> Tensor:
    tokens = x.flatten(0, 1)
    scores, chosen = functional.linear(tokens, layer["router"]).topk(config.chosen)
    experts, order = chosen.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(config.experts), right=True).int()
    rows = torch._grouped_mm(tokens[order // config.chosen], layer["up"].mT, ends)
    rows = torch._grouped_mm(_swiglu(rows), layer["down"].mT, ends)
    rows = rows[order.argsort()].unflatten(0, (-1, config.chosen))
    return (rows * scores.softmax(-1)[..., None]).sum(1).view(x.shape)


def _cached(cache: Any, x: Tensor) -> Tensor:
    if not isinstance(cache, tuple):
        cache[:, -1:] = x
        return cache
    values, scales = cache
    scales[:, -1:] = scale = x.abs().amax(-1, keepdim=True) / 127
    values[:, -1:] = (x / scale).round().clamp(-127, 127)
    return values * scales


def _layer(config: Any, layer: Weights, x: Tensor, turns: Tensor, cache: Any = None) -> Tensor:
    heads = _project(functional.rms_norm(x, x.shape[-1:], layer["norm1"]), layer["qkv"])
    counts = [config.heads, config.key_heads, config.key_heads]
    query, key, value = heads.unflatten(2, (-1, config.head_size)).split(counts, 2)
    query, key = _rotate(query, turns), _rotate(key, turns)
    if cache:
        key, value = map(_cached, cache, (key, value))
    x = x + _project(_attend(query, key, value, is_causal=not cache), layer["out"])
    normal = functional.rms_norm(x, x.shape[-1:], layer["norm2"])
    if config.experts:
        return x + _experts(config, layer, normal)
    return x + _project(_swiglu(_project(normal, layer["up"])), layer["down"])


def _logits(ends: Weights, x: Tensor) -> Tensor:
    return _project(functional.rms_norm(x, x.shape[-1:], ends["norm"]), ends["head"])


def _training(parameters: list[Tensor], logits: Callable[[], Tensor], labels: Tensor) -> Step:
    optimiser = torch.optim.AdamW(parameters, 1e-4, weight_decay=1e-4, foreach=True)

    def step() -> None:
        optimiser.zero_grad()
        functional.cross_entropy(logits().flatten(0, 1).float(), labels.flatten()).backward()
        optimiser.step()

    return step


def training(config: Any, length: int, shards: int = 1, remat: bool = True) -> Step:
    def shard(shapes: dict[str, tuple[int, ...]]) -> Weights:
        parts = {name: (first // shards, *rest) for name, (first, *rest) in shapes.items()}
        return {name: torch.empty(shape, requires_grad=True) for name, shape in parts.items()}

    def gather(weights: Weights) -> Weights:
        halves = {name: x.to(HALF) for name, x in weights.items()}
        return {name: _Gather.apply(x, shards) if shards > 1 else x for name, x in halves.items()}

    def run(layer: Weights, x: Tensor) -> Tensor:
        return _layer(config, gather(layer), x, turns)

    def logits() -> Tensor:
        whole = gather(ends)
        x = functional.embedding(tokens, whole["embed"])
        for layer in layers:
            x = checkpoint(run, layer, x, use_reentrant=False) if remat else run(layer, x)
        return _logits(whole, x)

    of_ends, of_layer = _shapes(config)
    ends, layers = shard(of_ends), [shard(of_layer) for _ in range(config.layers)]
    tokens = torch.zeros(1, length, dtype=torch.int64)
    turns = torch.empty(2, length, 1, config.head_size, dtype=HALF)
    return _training([x for each in (ends, *layers) for x in each.values()], logits, tokens)


def decoding(config: Any, is_int8: bool) -> Step:
    def stored(shape: tuple[int, ...], of_scale: tuple[int, ...]) -> Any:
        if is_int8 and len(shape) > 1:
            return torch.empty(shape, dtype=torch.int8), torch.empty(of_scale, dtype=HALF)
        return torch.empty(shape, dtype=HALF)

    def weights(shapes: dict[str, tuple[int, ...]]) -> Weights:
        return {name: stored(shape, shape[:1]) for name, shape in shapes.items()}

    of_ends, of_layer = _shapes(config)
    embed = torch.empty(of_ends.pop("embed"), dtype=HALF)
    ends, layers = weights(of_ends), [weights(of_layer) for _ in range(config.layers)]
    places = DECODING_BATCH, CACHE_LENGTH, config.key_heads
    caches = [[stored((*places, config.head_size), (*places, 1)) for _ in "kv"] for _ in layers]
    tokens = torch.zeros(DECODING_BATCH, 1, dtype=torch.int64)
    turns = torch.empty(2, 1, 1, config.head_size, dtype=HALF)

    def step() -> Tensor:
        x = functional.embedding(tokens, embed)
        for layer, cache in zip(layers, caches, strict=True):
            x = _layer(config, layer, x, turns, cache)
        return _logits(ends, x).argmax(-1)

    return step


def gpt2(layers: int, width: int, heads: int, length: int, vocabulary: int) -> Step:
    def pair(*shape: int) -> list[Tensor]:
        return [torch.empty(each, requires_grad=True) for each in (shape, shape[:1])]

    def dense(x: Tensor, weights: list[Tensor]) -> Tensor:
        return functional.linear(x, *(each.to(HALF) for each in weights))

    def norm(x: Tensor, weights: list[Tensor]) -> Tensor:
        scale, bias = (each.to(HALF) for each in weights)
        return functional.layer_norm(x, (width,), scale, bias)

    def logits() -> Tensor:
        table = embed.to(HALF)
        x = functional.dropout(functional.embedding(tokens, table) + places.to(HALF), DROPOUT)
        for first, qkv, out, second, up, down in blocks:
            arrays = dense(norm(x, first), qkv).unflatten(2, (3 * heads, -1)).chunk(3, 2)
            attended = _attend(*arrays, is_causal=True, dropout_p=DROPOUT)
            x = x + functional.dropout(dense(attended, out), DROPOUT)
            hidden = functional.gelu(dense(norm(x, second), up), approximate="tanh")
            x = x + functional.dropout(dense(hidden, down), DROPOUT)
        return functional.linear(norm(x, last), table)

    def block() -> list[list[Tensor]]:
        attention = [pair(width), pair(3 * width, width), pair(width, width)]
        return [*attention, pair(width), pair(4 * width, width), pair(width, 4 * width)]

    blocks = [block() for _ in range(layers)]
    embed, places, last = pair(vocabulary, width)[0], pair(length, width)[0], pair(width)
    tokens = torch.zeros(BATCH, length, dtype=torch.int64)
    inner = (x for pairs in blocks for each in pairs for x in each)
    return _training([embed, places, *last, *inner], logits, tokens)
