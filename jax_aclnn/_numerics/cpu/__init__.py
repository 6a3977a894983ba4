"""Forms that only steer XLA's CPU compiler. Each has the value of a plainer one."""
