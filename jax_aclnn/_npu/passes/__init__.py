"""Each pass rewrites one function of the graph. `compiler.PASSES` has their order."""
