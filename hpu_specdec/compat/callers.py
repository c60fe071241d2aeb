"""Finding the object on whose behalf vLLM has called the platform.

The fault: the platform is one object for the whole process, and its hooks are not told which
engine they are called for, nor what the user asked of it.
"""

import inspect
from typing import TypeVar

T = TypeVar("T")


def nearest_caller(kind: type[T]) -> T | None:
    """The innermost object of this class that has a method running in this thread."""
    frame = inspect.currentframe()
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(caller := frame.f_locals.get("self"), kind):
            return caller
        frame = frame.f_back
    return None
