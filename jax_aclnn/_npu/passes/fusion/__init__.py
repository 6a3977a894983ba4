"""The passes that gather elementwise work and reductions for generated kernels."""
