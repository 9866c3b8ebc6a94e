"""Keeps tests, and the third-party clients that they drive, off the real network."""

import ctypes
import fcntl
import socket
import struct
import sys

_CLONE_NEWNET = 0x40000000
_SET_INTERFACE_FLAGS = 0x8914
_UP_LOOPBACK_RUNNING = 0x49


def keep_to_loopback():
    """Move this thread, and all that it starts, to a network of its own. That needs root."""
    if sys.platform != "linux" or ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        return False
    with socket.socket() as handle:
        fcntl.ioctl(
            handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP_LOOPBACK_RUNNING)
        )
    return True
