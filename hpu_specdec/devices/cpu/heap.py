"""Telling glibc when to give freed memory back to the kernel."""

import ctypes
from contextlib import suppress


def keep_freed_memory() -> None:
    """Stop glibc returning large temporaries to the kernel, only to fault them in again."""
    trim_threshold, mmap_threshold = -1, -3
    with suppress(AttributeError):  # Another C library may lack these calls.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**25)


def return_freed_memory() -> None:
    """Warm-up runs the largest passes, whose memory most servers will never need again."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
