"""What joins the compiler to JAX and to the native plugin."""
