"""The operators: for each, a formula, its kernels and its public function."""
