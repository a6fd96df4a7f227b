"""Keep the processes of a test on loopback, and note any attempt to leave it."""

import os
import sys

#: urllib3 tries the second when it is imported.
HOSTS = {"127.0.0.1", "::1"}


def guard(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0] or ""
    else:
        return
    if host is not None and (log := os.environ.get("LOOPBACK_LOG")):
        with open(log, "a") as file:
            print(event, host or "everywhere", file=file)
        if host not in HOSTS:
            raise PermissionError(f"{host!r} is not loopback")


sys.addaudithook(guard)
