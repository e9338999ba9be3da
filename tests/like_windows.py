"""A stand-in for native Windows. It changes the process for good, so only a subprocess may import it."""

import builtins
import errno
import importlib
import io
import multiprocessing.context
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

# The libraries have their own ways for Windows, which need the real one. So they are loaded first.
LIBRARIES = """torch matplotlib.pyplot matplotlib.backends.backend_agg anywidget filelock nbformat psutil
    tqdm.auto"""
MISSING_MODULES = "fcntl resource termios tty pty pwd grp"
MISSING_FROM_OS = """fork killpg setpgid setsid getpgid getuid register_at_fork sched_getaffinity
    sched_setscheduler getloadavg mkfifo O_ASYNC O_NONBLOCK WNOHANG"""
MISSING_FROM_SIGNAL = "SIGKILL SIGALRM SIGHUP SIGIO SIGUSR1 SIGUSR2 SIGCHLD alarm setitimer pthread_sigmask"

for library in LIBRARIES.split():
    importlib.import_module(library)

import fcntl  # noqa: E402

posix_open = io.open
posix_fsync = os.fsync


def windows_open(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *args, **kwargs):
    if "b" not in mode:
        if encoding in (None, "locale"):
            encoding = "cp1252"
        if newline is None and "r" not in mode:
            newline = "\r\n"
    return posix_open(file, mode, buffering, encoding, errors, newline, *args, **kwargs)


def windows_fsync(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Bad file descriptor")
    posix_fsync(descriptor)


# Python's own subprocess and shutil have ways for Windows too, so they keep what their ways for POSIX need.
shutil.os = subprocess.os = SimpleNamespace(**vars(os))
subprocess.signal = SimpleNamespace(**vars(signal))

sys.platform = "win32"
sys.modules.update(dict.fromkeys(MISSING_MODULES.split()))
for module, names in ((os, MISSING_FROM_OS), (signal, MISSING_FROM_SIGNAL)):
    for name in names.split():
        vars(module).pop(name, None)
for method in ("fork", "forkserver"):
    del multiprocessing.context._concrete_contexts[method]
builtins.open = io.open = windows_open
io.text_encoding = lambda encoding, stacklevel=2: encoding or "locale"
os.fsync = windows_fsync
sys.stdout.reconfigure(encoding="cp1252", errors="surrogateescape")
