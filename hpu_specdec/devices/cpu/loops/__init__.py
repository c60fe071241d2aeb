"""The code that runs inside kernels, and that Numba compiles for the processor at hand."""
