"""Places for a run's temporary files and for the fork server's socket, whatever TMPDIR is."""

import os
import socket
import tempfile
from multiprocessing.util import get_temp_dir
from pathlib import Path

SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


def new_folder() -> Path:
    if not os.path.isdir(tempfile.gettempdir()):  # removed since Python chose it
        tempfile.tempdir = None
    return Path(tempfile.mkdtemp(prefix="bubblelab-"))


def make_room_for_socket() -> bool:
    """Have multiprocessing keep its sockets where they work. False if there is no such place.

    A socket's path has room for about 100 bytes, and some file systems hold no sockets at all.
    """
    usual = tempfile.gettempdir()
    tempfile.tempdir = next(filter(_has_room, (usual, *SHORT_FOLDERS)), usual)
    try:
        folder = get_temp_dir()  # the first call decides, for the life of this process
    finally:
        tempfile.tempdir = usual
    return _takes_socket(folder)


def _has_room(parent: str) -> bool:
    try:
        with tempfile.TemporaryDirectory(prefix="pymp-", dir=parent) as folder:
            return _takes_socket(folder)
    except OSError:
        return False


def _takes_socket(folder: str) -> bool:
    path = tempfile.mktemp(prefix="listener-", dir=folder)  # named as multiprocessing names its own
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.bind(path)
    except OSError:
        return False
    os.unlink(path)
    return True
