"""A U-Net, in Equinox, learns to segment noisy discs and rings, with `jax_aclnn.nll_loss2d`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import training

import jax_aclnn


class UNet(eqx.Module):
    down: eqx.nn.Conv2d
    middle: eqx.nn.Conv2d
    up: eqx.nn.ConvTranspose2d
    merge: eqx.nn.Conv2d
    classify: eqx.nn.Conv2d

    def __init__(self, key: jax.Array) -> None:
        keys = jax.random.split(key, 5)
        self.down = eqx.nn.Conv2d(1, 8, 3, padding=1, key=keys[0])
        self.middle = eqx.nn.Conv2d(8, 16, 3, padding=1, key=keys[1])
        self.up = eqx.nn.ConvTranspose2d(16, 8, 2, stride=2, key=keys[2])
        self.merge = eqx.nn.Conv2d(16, 8, 3, padding=1, key=keys[3])
        self.classify = eqx.nn.Conv2d(8, 3, 1, key=keys[4])

    def __call__(self, image: jax.Array) -> jax.Array:
        fine = jax.nn.relu(self.down(image))
        coarse = jax.nn.relu(self.middle(eqx.nn.MaxPool2d(2, 2)(fine)))
        return self.classify(jax.nn.relu(self.merge(jnp.concatenate([fine, self.up(coarse)]))))


def make_task(dtype: Any) -> training.Task:
    random = np.random.default_rng(0)
    distances = np.hypot(*(np.indices((16, 16))[:, None] - random.uniform(5, 11, (2, 4, 1, 1))))
    labels = np.digitize(distances, [3, 6]).astype(np.int32)
    images = (labels - 1 + random.normal(0, 0.3, labels.shape))[:, None].astype(np.float32)

    def loss(model: UNet, statistics: None, batch: Any) -> tuple[jax.Array, None]:
        model, images = jax.tree.map(lambda x: x.astype(dtype), (model, batch[0]))
        scores = jax.nn.log_softmax(jax.vmap(model)(images).astype(jnp.float32), axis=1)
        return jax_aclnn.nll_loss2d(scores, batch[1]), None

    return training.Task(loss, jax.jit(UNet)(jax.random.key(0)), (images, labels))


if __name__ == "__main__":
    training.main(make_task)
