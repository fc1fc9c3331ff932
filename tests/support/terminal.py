"""Plays a person at a terminal."""

import contextlib
import fcntl
import os
import pty
import select
import struct
import termios


def converse(argv, steps):
    """Each step waits for a text, then types. Returns all that was shown, and the exit status."""
    pid, terminal = pty.fork()
    if pid == 0:
        fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("HHHH", 33, 111, 0, 0))
        os.execvp(argv[0], argv)

    def read():
        assert select.select([terminal], [], [], 60)[0], f"nothing more after {screen!r}"
        return os.read(terminal, 4096).decode(errors="replace")

    screen, seen = "", 0
    for expected, keys in steps:
        while expected not in screen[seen:]:
            screen += read()
        seen = len(screen)
        os.write(terminal, keys.encode())
    with contextlib.suppress(OSError):  # the terminal closes with its last process
        while True:
            screen += read()
    os.close(terminal)
    return screen, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
