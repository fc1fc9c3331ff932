"""Raw connections to the daemon, under any uid. They run on a simulated node."""

import contextlib
import os
import socket


def connect(uid):
    connection = socket.socket(socket.AF_UNIX)
    os.seteuid(uid)
    try:
        connection.connect("/run/gpufence/socket")
    finally:
        os.seteuid(0)
    connection.settimeout(60)  # only now: with a timeout, connect does not wait for a place
    return connection


def exchange(message, uid=0):
    with connect(uid) as connection:
        with contextlib.suppress(BrokenPipeError):  # it can refuse us unheard
            connection.sendall(message)
        return connection.makefile().readline()
