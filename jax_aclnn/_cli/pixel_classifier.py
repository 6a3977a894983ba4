"""The small model that the demo trains on both lowerings."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_aclnn

Parameters = dict[str, Array]

STEPS, _LEARNING_RATE = 40, 0.25
IMAGES, SIDE, _CLASSES, _HIDDEN, _UNLABELLED = 4, 16, 3, 8, 255


def _pictures() -> tuple[np.ndarray, np.ndarray]:
    """Noisy rings, each of one class and one colour. A tenth of the pixels have no label."""
    random = np.random.default_rng(0)
    centres = random.uniform(0, SIDE, (IMAGES, 2, 1, 1))
    radii = np.linalg.norm(np.indices((SIDE, SIDE)) - centres, axis=1)
    labels = (radii // 4 % _CLASSES).astype(np.int32)
    colours = np.moveaxis(np.eye(_CLASSES)[labels], -1, 1)
    images = (colours + random.normal(0, 0.3, colours.shape)).astype(np.float32)
    return images, np.where(random.random(labels.shape) < 0.1, _UNLABELLED, labels)


def _image_loss(parameters: Parameters, image: Array, labels: Array) -> Array:
    denoised = jax_aclnn.hardshrink(parameters["gain"] * image, 0.1)
    hidden = jax_aclnn.log_sigmoid(jnp.einsum("fc,chw->fhw", parameters["hidden"], denoised))
    logits = jnp.einsum("kf,fhw->khw", parameters["output"], hidden) + parameters["bias"]
    scores = jax_aclnn.log_softmax(logits, axis=0)
    return jax_aclnn.nll_loss2d(scores[None], labels[None], ignore_index=_UNLABELLED)


def _loss(parameters: Parameters, images: Array, labels: Array) -> Array:
    losses = jax.vmap(_image_loss, (None, 0, 0))(parameters, images, labels)
    return losses.mean() + 1e-3 * jax_aclnn.mse_loss(parameters["hidden"], 0.0)


def _step(parameters: Parameters, images: Array, labels: Array) -> tuple[Array, Parameters]:
    loss, gradients = jax.value_and_grad(_loss)(parameters, images, labels)
    return loss, jax_aclnn.foreach_add(parameters, gradients, alpha=-_LEARNING_RATE)


def train(backend: str) -> tuple[np.ndarray, Parameters]:
    """The loss before each step and after the last, and the trained parameters."""
    random = np.random.default_rng(1)
    parameters: dict[str, Any] = {
        "gain": np.ones((_CLASSES, 1, 1), np.float32),
        "hidden": random.normal(0, 1, (_HIDDEN, _CLASSES)).astype(np.float32),
        "output": random.normal(0, 0.1, (_CLASSES, _HIDDEN)).astype(np.float32),
        "bias": np.zeros((_CLASSES, 1, 1), np.float32),
    }
    step, pictures, losses = jax.jit(_step), _pictures(), []
    with jax_aclnn.backend(backend):
        for _ in range(STEPS + 1):
            loss, parameters = step(parameters, *pictures)
            losses.append(loss)
    return np.array(losses), parameters
