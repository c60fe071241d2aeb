"""vLLM's own models, with our attention, recurrent layers and experts in place of theirs."""
