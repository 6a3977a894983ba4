"""A ResNet with batch norm, in Flax, learns which way the stripes in an image run."""

import functools
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import training


class ResNet(nn.Module):
    dtype: Any
    width: int = 8

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv = functools.partial(nn.Conv, use_bias=False, dtype=self.dtype)
        norm = functools.partial(nn.BatchNorm, use_running_average=False, dtype=self.dtype)
        x = nn.max_pool(nn.relu(norm()(conv(self.width, (5, 5))(x))), (3, 3), (2, 2), "SAME")
        for width, stride in ((self.width, 1), (2 * self.width, 2)):
            y = nn.relu(norm()(conv(width, (3, 3), stride)(x)))
            y = norm()(conv(width, (3, 3))(y))
            x = nn.relu(y + (x if x.shape == y.shape else norm()(conv(width, (1, 1), stride)(x))))
        return nn.Dense(4)(x.mean((1, 2)))


def make_task(dtype: Any, width: int = 8) -> training.Task:
    labels, (rows, columns) = np.arange(8, dtype=np.int32) % 4, np.indices((16, 16))
    stripes = np.sin([rows, columns, rows + columns, rows - columns])[labels, ..., None]
    images = (stripes + np.random.default_rng(0).normal(size=(8, 16, 16, 3))).astype(np.float32)
    model = ResNet(dtype, width)

    def loss(params: Any, statistics: Any, batch: Any) -> tuple[jax.Array, Any]:
        logits, statistics = model.apply(
            {"params": params, **statistics}, batch[0], mutable="batch_stats"
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), statistics

    variables = dict(jax.jit(model.init)(jax.random.key(0), images))
    return training.Task(loss, variables.pop("params"), (images, labels), variables)


if __name__ == "__main__":
    training.main(make_task)
