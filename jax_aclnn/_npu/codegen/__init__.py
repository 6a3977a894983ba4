"""Generated kernels: from a loop nest to the vendor's MLIR, and on to a checked binary."""
