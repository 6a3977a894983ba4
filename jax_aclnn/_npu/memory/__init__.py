"""Buffer assignment: where each buffer of a program lies."""
