"""Files in memory. Python's `mmap` keeps each file open, and a store may have more files than a process may open."""

import ctypes
import errno
import mmap
import os
import sys
import weakref
from typing import IO

import numpy as np

if sys.platform != "win32":
    _LIBC = ctypes.CDLL(None, use_errno=True)
    _LIBC.mmap.restype = ctypes.c_ssize_t
    _LIBC.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    _LIBC.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    _LIBC.msync.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    _LIBC.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_MADV_COLLAPSE = 25
_PIECE_NBYTES = 1 << 22
_MS_SYNC = 16 if sys.platform == "darwin" else 4


class _Mapping:
    """NumPy keeps this as the base of all views, and so keeps the file mapped."""

    def __init__(self, stream: IO[bytes], offset: int, nbytes: int) -> None:
        protection = mmap.PROT_READ | mmap.PROT_WRITE * stream.writable()
        address = _checked(_LIBC.mmap(None, nbytes, protection, mmap.MAP_SHARED, stream.fileno(), offset))
        weakref.finalize(self, _LIBC.munmap, address, nbytes).atexit = False
        data = (address, not stream.writable())
        self.__array_interface__ = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": data}


def mapped_bytes(stream: IO[bytes]) -> np.ndarray:
    """All of a file, which may then be closed. If it is open for writing, a change to the array changes it."""
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    return mapped_part(stream, 0, os.fstat(stream.fileno()).st_size)


def mapped_part(stream: IO[bytes], offset: int, nbytes: int) -> np.ndarray:
    """As `mapped_bytes`, from the start of a page on."""
    return np.asarray(_Mapping(stream, offset, nbytes))


def require_room(descriptor_or_folder: int | os.PathLike[str], nbytes: int) -> None:
    """Raise an `OSError` unless the file system has so many bytes free."""
    system = os.statvfs(descriptor_or_folder)
    if nbytes > system.f_bavail * system.f_frsize:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def reserve(stream: IO[bytes], nbytes: int, offset: int = 0) -> None:
    """Take the space for a part of a file now: a write to a mapped hole that finds none would kill the process."""
    descriptor = stream.fileno()
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, offset, nbytes)
        return
    for start in range(offset, offset + nbytes, _PIECE_NBYTES):
        size = min(_PIECE_NBYTES, offset + nbytes - start)
        os.pwrite(descriptor, os.pread(descriptor, size, start).ljust(size, b"\0"), start)


def collapse_to_huge_pages(pages: np.ndarray) -> None:
    """For shared memory, which otherwise has small ones. Linux before 6.1 refuses, and random reads are then slower."""
    if sys.platform == "linux":
        _LIBC.madvise(pages.ctypes.data, pages.nbytes, _MADV_COLLAPSE)


def flush(pages: np.ndarray) -> None:
    """Wait until the changes to what `mapped_bytes` gave are on the disk."""
    _checked(_LIBC.msync(pages.ctypes.data, pages.nbytes, _MS_SYNC))


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
