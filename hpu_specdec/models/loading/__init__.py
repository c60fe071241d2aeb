"""Building a model with vLLM, and checking what it loads."""
