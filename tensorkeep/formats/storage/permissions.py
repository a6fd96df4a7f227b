"""Carry a local file's permissions over to the file that replaces it."""

from __future__ import annotations

import os
import stat
import sys
from contextlib import suppress

_ACL = "system.posix_acl_access"


def copy(source: str, status: os.stat_result, target: str) -> None:
    """Copy the owner, the group, the mode and any ACL, as far as this user and file system may."""
    if sys.platform == "win32":  # A read-only file could not be replaced the next time.
        return
    mode = stat.S_IMODE(status.st_mode)
    # A folder of ours must stay ours to fill, and a new file takes no set-id bits.
    mode = mode | stat.S_IRWXU if stat.S_ISDIR(status.st_mode) else mode & 0o777
    with suppress(OSError):
        own = os.stat(target)
        if own.st_gid != status.st_gid:
            try:
                os.chown(target, -1, status.st_gid)
            except OSError:  # Another group gets no more than everyone does.
                mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        if sys.platform == "linux":
            with suppress(OSError):  # It may have inherited one that `source` no longer has.
                os.removexattr(target, _ACL)
            with suppress(OSError):
                os.setxattr(target, _ACL, os.getxattr(source, _ACL))
        os.chmod(target, mode)
        if own.st_uid != status.st_uid:
            os.chown(target, status.st_uid, -1)


def hide(folder: str, like: str) -> None:
    """Close `folder` to the group and to others, if they may not read the file `like`."""
    with suppress(OSError):
        allowed = os.stat(like).st_mode
        closed = 0 if allowed & stat.S_IRGRP else stat.S_IRWXG
        closed |= 0 if allowed & stat.S_IROTH else stat.S_IRWXO
        if closed:
            os.chmod(folder, stat.S_IMODE(os.stat(folder).st_mode) & ~closed)
