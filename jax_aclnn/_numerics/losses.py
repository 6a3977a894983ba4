"""The loss of each element of float32 ``x`` and ``target``. The family sums or averages it."""

import jax.numpy as jnp
from jax import Array

from jax_aclnn._numerics import special
from jax_aclnn._numerics.arithmetic import at_least, clip_magnitude
from jax_aclnn._numerics.cpu.fusion import in_one_loop
from jax_aclnn._numerics.derivatives import slopes_first, with_derivatives
from jax_aclnn._numerics.extremes import FLOAT32_TINY, divide


def squared_error(x: Array, target: Array) -> Array:
    return jnp.square(x - target)


def absolute_error(x: Array, target: Array) -> Array:
    return special.magnitude(x - target)


def _over_beta(x: Array, beta: Array) -> Array:
    return divide(x, jnp.where(beta > 0, beta, 1))


def smooth_l1_slope(difference: Array, beta: Array) -> Array:
    """``clip(difference / beta, -1, 1)``, which is the sign when ``beta`` is 0."""
    is_near = jnp.abs(difference) < beta
    near = _over_beta(jnp.where(is_near, difference, 0), beta)
    return jnp.where(is_near, near, jnp.sign(difference))


@with_derivatives(
    lambda t, difference, beta: t * smooth_l1_slope(difference, beta),
    lambda t, difference, beta: t * (-0.5 * jnp.square(smooth_l1_slope(difference, beta))),
)
def _smooth_l1(difference: Array, beta: Array) -> Array:
    distance = jnp.abs(difference)
    near = 0.5 * distance * _over_beta(distance, beta)
    return jnp.where(distance < beta, near, distance - 0.5 * beta)


def smooth_l1(x: Array, target: Array, beta: Array) -> Array:
    return _smooth_l1(x - target, beta)


@with_derivatives(
    lambda t, difference, delta: t * clip_magnitude(difference, delta),
    lambda t, difference, delta: t * at_least(jnp.abs(difference) - delta, 0),
)
def _huber(difference: Array, delta: Array) -> Array:
    # The rescue of a mean may scale `delta` to 0, which would make an infinite loss NaN.
    slope = clip_magnitude(difference, at_least(delta, FLOAT32_TINY))
    return slope * (difference - 0.5 * slope)


def huber(x: Array, target: Array, delta: Array) -> Array:
    return _huber(x - target, delta)


def _weighted(weight: Array, loss: Array) -> Array:
    """``weight * loss``, where a weight of 0 silences even an infinite loss."""
    return weight * jnp.where((weight == 0) & jnp.isinf(loss), 0, loss)


@with_derivatives(
    lambda t, x, y, p: t * ((1 - y) * special.sigmoid(x) - p * y * special.sigmoid_of_negative(x)),
    lambda t, x, y, p: t * (_weighted(p, special.softplus(-x)) - special.softplus(x)),
    lambda t, x, y, p: t * _weighted(y, special.softplus(-x)),
)
@in_one_loop
def _logistic_loss(x: Array, y: Array, p: Array) -> Array:
    """``(1 - y) softplus(x) + p y softplus(-x)``, from terms that never cancel."""
    linear = _weighted(jnp.where(x > 0, 1 - y, p * y), jnp.abs(x))
    return linear + (1 - y + p * y) * special.log1p_exp_neg_abs(x)


@slopes_first
def _weighted_logistic_loss(x: Array, y: Array, p: Array, weight: Array) -> Array:
    return _weighted(weight, _logistic_loss(x, y, p))


def binary_cross_entropy(
    x: Array, target: Array, weight: Array | None, pos_weight: Array | None
) -> Array:
    p = jnp.ones_like(x) if pos_weight is None else pos_weight
    if weight is None:
        return _logistic_loss(x, target, p)
    return _weighted_logistic_loss(x, target, p, weight)


def without_zero_targets(x: Array, target: Array, log_target: bool) -> tuple[Array, Array]:
    """Where the target has no mass, make both sides certain: their divergence is 0 too."""
    is_massless = jnp.isneginf(target) if log_target else target == 0
    return jnp.where(is_massless, 0, x), jnp.where(is_massless, 0 if log_target else 1, target)


def kl_div(x: Array, target: Array, log_target: bool) -> Array:
    @slopes_first
    def divergence(x: Array, target: Array) -> Array:
        return jnp.exp(target) * (target - x) if log_target else target * (jnp.log(target) - x)

    return divergence(*without_zero_targets(x, target, log_target))
