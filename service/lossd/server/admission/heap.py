"""Keeping freed memory while requests keep coming, since fresh pages cost more than most of the work on them."""

import ctypes
import gc
import platform

from lossd.limits import GIB, MIB

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h


def keep() -> None:
    if _GLIBC:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 32 * MIB)  # the most that glibc takes
        _GLIBC.mallopt(_TRIM_THRESHOLD, GIB)
        _GLIBC.mallopt(_ARENA_MAX, 1)  # a thread's own arena could not be trimmed


def release(collect: bool) -> None:
    if collect:
        gc.collect()  # an idle worker allocates too little to set off a collection, and a cycle may hold tensors
    if _GLIBC:
        _GLIBC.malloc_trim(0)
