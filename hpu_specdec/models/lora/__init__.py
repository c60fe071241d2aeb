"""LoRA adapters, of which each request of a batch may have its own."""
