"""Reads the platform's switches."""

import os


def setting(variable: str, *allowed: str, default: str) -> str:
    """The value of an environment variable that has a few to choose from."""
    if (chosen := os.environ.get(variable) or default) not in allowed:
        raise ValueError(f"{variable} is {chosen!r}, but must be {' or '.join(map(repr, allowed))}")
    return chosen
