"""Corrections to vLLM's HTTP server and its validation of requests."""
