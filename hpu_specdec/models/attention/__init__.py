"""Attention over a paged KV cache, in place of vLLM's layers."""
