"""Request options that between them reach every variant of the sampler."""

VARIANTS = [{}, {"temperature": 1}]
