"""Time and memory of the engine, its kernels and `prepare`."""
