"""Recurrent layers in place of vLLM's, with their state in slot tables."""
