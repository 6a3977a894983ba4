"""Rewrites arithmetic in the dtypes that the AI Core lacks into those that it has."""
