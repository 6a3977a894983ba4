"""The two forms of a program: a graph of operations, and a list of launches."""
