"""Training a draft head on a target's own generations."""
