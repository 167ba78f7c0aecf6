"""Files in memory. Python's `mmap` keeps each file open, and a store may have more files than a process may open."""

import ctypes
import io
import mmap
import os
import sys
import weakref

import numpy as np

if sys.platform != "win32":
    _LIBC = ctypes.CDLL(None, use_errno=True)
    _LIBC.mmap.restype = ctypes.c_ssize_t
    _LIBC.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    _LIBC.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    _LIBC.msync.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_MS_SYNC = 16 if sys.platform == "darwin" else 4


class _Mapping:
    """NumPy keeps this as the base of all views, and so keeps the file mapped."""

    def __init__(self, stream: io.FileIO) -> None:
        nbytes = os.fstat(stream.fileno()).st_size
        protection = mmap.PROT_READ | mmap.PROT_WRITE * stream.writable()
        address = _checked(_LIBC.mmap(None, nbytes, protection, mmap.MAP_SHARED, stream.fileno(), 0))
        weakref.finalize(self, _LIBC.munmap, address, nbytes).atexit = False
        data = (address, not stream.writable())
        self.__array_interface__ = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": data}


def mapped_bytes(stream: io.FileIO) -> np.ndarray:
    """All of a file, which may then be closed. If it is open for writing, a change to the array changes it."""
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    return np.asarray(_Mapping(stream))


def flush(pages: np.ndarray) -> None:
    """Wait until the changes to what `mapped_bytes` gave are on the disk."""
    _checked(_LIBC.msync(pages.ctypes.data, pages.nbytes, _MS_SYNC))


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
