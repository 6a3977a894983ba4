"""Time jax_aclnn beside plain JAX, PyTorch and the memory limit: ``python -m benchmarks``."""
