"""vLLM answers HTTP 400 only for its own class of error, which is no `ValueError`."""

from vllm.exceptions import VLLMValidationError


class RequestRefused(VLLMValidationError, ValueError):
    """An offline caller may catch it as either."""
