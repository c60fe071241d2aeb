"""Corrections to vLLM 0.33, and uses of its private names. Each names the fault that it is for."""
