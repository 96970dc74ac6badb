"""Makes training on a small CPU machine quicker, by keeping freed memory in the process."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def keep_freed_memory() -> None:
    """XLA allocates its scratch space at every step, and glibc would map and fault in fresh pages each time.

    It must be called before threads start. Hosts with many cores, as TPU hosts have, or with a GPU, are left alone:
    there one arena would make threads, such as the compiler's, wait on each other.
    """
    if platform.libc_ver()[0] == "glibc" and (os.cpu_count() or 1) <= 16 and not os.path.exists("/dev/nvidiactl"):
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)
