"""Recognises attention and its gradient, however they are spelled. docs/compiler.md tells how."""
