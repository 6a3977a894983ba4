"""Kernel selection: from a graph to launches."""
