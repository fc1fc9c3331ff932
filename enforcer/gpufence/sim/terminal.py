"""Keeps the admin's terminal out of a simulated node, where it would pass for a GPU.

The node gets a terminal of its own, and the process outside copies between the two.
"""

import contextlib
import fcntl
import os
import select
import socket
import termios
import threading
import tty
from collections.abc import Iterator

_STANDARD_STREAMS = (0, 1, 2)
_OUTPUT_FLAGS = 1
_RESIZE_CHECK_SECONDS = 0.2


def substitute(channel: socket.socket) -> int | None:
    """Inside: swaps each terminal on a standard stream for a new one. Returns such a stream."""
    streams = [fd for fd in _STANDARD_STREAMS if os.isatty(fd)]
    with channel:
        if not streams:
            return None
        master, slave = os.openpty()
        settings = termios.tcgetattr(streams[0])
        settings[_OUTPUT_FLAGS] &= ~termios.OPOST  # the outer terminal sees to line ends
        termios.tcsetattr(slave, termios.TCSANOW, settings)
        _copy_size(streams[0], master)
        socket.send_fds(channel, [b"."], [master])
    for fd in streams:
        os.dup2(slave, fd)
    os.close(master)
    os.close(slave)
    return streams[0]


def start_session(own_terminal: int | None) -> None:
    if own_terminal is not None:
        os.setsid()
        fcntl.ioctl(own_terminal, termios.TIOCSCTTY, 0)


@contextlib.contextmanager
def relayed(channel: socket.socket) -> Iterator[None]:
    """Outside: copies between the terminals, if the node made one."""
    received = socket.recv_fds(channel, 1, 1)[1]
    if not received:
        yield
        return
    screen = next(fd for fd in (1, 2, 0) if os.isatty(fd))
    with _raw_keyboard() as has_keyboard:
        copier = threading.Thread(target=_copy, args=(received[0], screen, has_keyboard))
        copier.start()
        yield
        copier.join()


def _copy(master: int, screen: int, has_keyboard: bool) -> None:
    os.set_blocking(master, False)
    typed = b""
    # Reading fails once nothing on the node has the terminal open.
    with contextlib.suppress(OSError), open(screen, "wb", closefd=False) as output:
        while True:
            sources = [master, 0] if has_keyboard and not typed else [master]
            sinks = [master] if typed else []
            readable, writable, _ = select.select(sources, sinks, [], _RESIZE_CHECK_SECONDS)
            _copy_size(screen, master)
            if master in readable:
                output.write(os.read(master, 1 << 16))
                output.flush()
            if 0 in readable:
                typed = os.read(0, 1024)
                has_keyboard = bool(typed)
            if writable:
                typed = typed[os.write(master, typed) :]
    os.close(master)


@contextlib.contextmanager
def _raw_keyboard() -> Iterator[bool]:
    try:
        is_ours = os.tcgetpgrp(0) == os.getpgrp()  # in the background, reading would stop us
    except OSError:
        is_ours = os.isatty(0)
    if not is_ours:
        yield False
        return
    saved = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    raw = termios.tcgetattr(0)
    raw[_OUTPUT_FLAGS] = saved[_OUTPUT_FLAGS]
    termios.tcsetattr(0, termios.TCSANOW, raw)
    try:
        yield True
    finally:
        with contextlib.suppress(termios.error):  # it may have hung up
            termios.tcsetattr(0, termios.TCSADRAIN, saved)


def _copy_size(source: int, target: int) -> None:
    fcntl.ioctl(target, termios.TIOCSWINSZ, fcntl.ioctl(source, termios.TIOCGWINSZ, bytes(8)))
