"""glibc malloc tuning, so that a CPU training step reuses the memory of the previous one.

By default glibc returns each large block to the kernel when it is freed, and a step then spends about a
fifth of its time on page faults.
"""

import ctypes
import os
import platform
from functools import cache

M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
MAX_TRIM_THRESHOLD_BYTES = 2**31 - 1  # the largest value that mallopt accepts


@cache
def disable_malloc_trim() -> None:
    """Disable mmap and trimming for the process, unless the environment already tunes malloc."""
    is_tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        # M_MMAP_THRESHOLD cannot replace M_MMAP_MAX: glibc up to 2.34 rejects values above 32 MiB.
        for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, MAX_TRIM_THRESHOLD_BYTES)):
            ctypes.CDLL(None).mallopt(option, value)
