"""The ``npu`` platform: its registration with JAX, and its compiler. See docs/compiler.md."""
