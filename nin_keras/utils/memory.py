"""Measuring free memory, rejecting a job that would not fit in it, and configuring the allocator."""

import ctypes
import gc
import platform
from contextlib import suppress
from pathlib import Path

from nin_keras.errors import NINError

# By the controllers field of `/proc/self/cgroup`, which is empty in cgroups v2 and "memory" in v1.
CGROUP_LIMIT_FILENAMES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
M_TOP_PAD, M_MMAP_MAX = -2, -4  # the `mallopt` parameters, from malloc.h


def configure_memory_management() -> None:
    """Favor speed in the garbage collector and in malloc. This is process-wide, so only an entry point may call it."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)  # full collections over TensorFlow's objects would add 1.5 s
    if platform.libc_ver()[0] == "glibc":
        # By default, malloc releases each step's activations to the OS, and the next step incurs page faults.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TOP_PAD, 64 << 20)
        libc.mallopt(M_MMAP_MAX, 0)


def get_free_memory(reserved_address_space: int = 0) -> float:
    """Return the bytes that this process can still allocate, within the limits of the machine, container and `ulimit`.

    Args:
        reserved_address_space: The bytes of address space that the job will map without using them.
    """
    import psutil

    process = psutil.Process()
    free_bytes_by_limit = [psutil.virtual_memory().available]
    if psutil.LINUX:
        usage = process.memory_info()
        address_space_bytes = max(usage.vms, usage.rss + reserved_address_space)
        for resource, used_bytes in ((psutil.RLIMIT_AS, address_space_bytes), (psutil.RLIMIT_DATA, usage.data)):
            soft_limit, _ = process.rlimit(resource)
            if soft_limit != psutil.RLIM_INFINITY:
                free_bytes_by_limit.append(soft_limit - used_bytes)
        free_bytes_by_limit += [limit - usage.rss for limit in _read_cgroup_limits()]
    return max(0, min(free_bytes_by_limit))


def _read_cgroup_limits() -> list[int]:
    """Return the memory limits, in bytes, of this process's control groups and of their ancestors."""
    limits = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, cgroup = line.split(":", 2)
            filename = CGROUP_LIMIT_FILENAMES.get(controllers)
            if not filename:
                continue
            for cgroup_path in (Path(cgroup), *Path(cgroup).parents):
                limit_path = Path(f"/sys/fs/cgroup/{controllers}/{cgroup_path}/{filename}")
                with suppress(OSError, ValueError):  # the file contains "max" if there is no limit
                    limits.append(int(limit_path.read_text()))
    return limits


def require_memory(required_bytes: float, job_description: str, remedy: str, free_bytes: float | None = None) -> None:
    """Raise `NINError` if `required_bytes` exceeds `free_bytes`, which defaults to `get_free_memory()`."""
    free_bytes = get_free_memory() if free_bytes is None else free_bytes
    if required_bytes > free_bytes:
        raise NINError(
            f"{job_description} needs about {required_bytes / 1e9:,.1f} GB of memory, and {free_bytes / 1e9:,.1f} GB "
            f"are free. {remedy}"
        )
