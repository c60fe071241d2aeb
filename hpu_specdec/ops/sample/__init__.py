"""The sampler's arithmetic."""
