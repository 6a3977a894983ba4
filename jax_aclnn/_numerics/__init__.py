"""Float32 mathematics in plain jnp: the building blocks of the jnp lowering."""
