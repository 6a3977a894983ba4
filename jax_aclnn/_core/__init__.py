"""The factory that turns an operator's declaration into JAX primitives."""
