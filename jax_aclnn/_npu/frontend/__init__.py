"""From what JAX hands over to a graph for one device."""
