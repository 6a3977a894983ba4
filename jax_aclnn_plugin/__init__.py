"""JAX imports this in every process, so it does nothing unless ``npu`` is asked for."""

import jax


def initialize() -> None:
    if "npu" in (jax.config.values["jax_platforms"] or "").split(","):
        from jax_aclnn._npu.plugin import registration

        registration.register_unless_taken()
