"""Whether another user could have written a file, or put something else in its place."""

from __future__ import annotations

import contextlib
import errno
import grp
import os
import pwd
import stat
import sys
from pathlib import Path

_MOST_LINKS = 40
_ACCESS_LIST = "system.posix_acl_access"


def exposure(path: str, *, trust_own_group: bool = True) -> str | None:
    """Why another user could change what ``path`` leads to; ``None`` if none could.

    Every folder and link on the way counts. Raises `OSError` if the path leads nowhere.

    Args:
        trust_own_group: Whether a group that is named after the user, and lists nobody else, is
            taken to be the user alone. Many systems let that group write every new file.
    """
    above_home = _above_home()
    rest, reached, links = list(reversed(Path(path).absolute().parts)), "", 0
    while rest:
        step = os.path.normpath(os.path.join(reached, rest.pop()))
        found = os.lstat(step)
        # Whoever can replace the home folder has the account already.
        if step not in above_home and (why := _why_open(step, step, found, trust_own_group)):
            return why
        if not stat.S_ISLNK(found.st_mode):
            reached = step
        elif (links := links + 1) > _MOST_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        else:
            rest += reversed(Path(os.readlink(step)).parts)
    return None


def exposure_of_open(descriptor: int, path: str) -> str | None:
    """As `exposure`, for a file that is open. It can no longer be replaced, wherever it lies."""
    return _why_open(path, descriptor, os.fstat(descriptor), trust_own_group=True)


def _why_open(
    path: str, handle: str | int, found: os.stat_result, trust_own_group: bool
) -> str | None:
    mode = found.st_mode
    # In a user namespace, root goes by another number.
    if found.st_uid not in (os.geteuid(), 0, os.stat("/").st_uid):
        return f"{path} belongs to {_user_name(found.st_uid)}"
    # In a sticky folder only an entry's owner can replace it, and that is checked next.
    if stat.S_ISLNK(mode) or (stat.S_ISDIR(mode) and mode & stat.S_ISVTX):
        return None
    if mode & stat.S_IWOTH:
        return f"everyone can write to {path}"
    if mode & stat.S_IWGRP and not (trust_own_group and _only_user_in_group(handle, found.st_gid)):
        return f"its group can write to {path}"
    return None


def _only_user_in_group(handle: str | int, gid: int) -> bool:
    # With an access list, the group's bits stand for everyone whom the list names.
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and _ACCESS_LIST in os.listxattr(handle):
            return False
    with contextlib.suppress(KeyError):
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
        return gid == user.pw_gid and {group.gr_name, *group.gr_mem} == {user.pw_name}
    return False


def _above_home() -> set[str]:
    with contextlib.suppress(KeyError):
        home = Path(pwd.getpwuid(os.geteuid()).pw_dir)
        return {str(parent) for path in (home, home.resolve()) for parent in path.parents}
    return set()


def _user_name(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"user {uid}"
