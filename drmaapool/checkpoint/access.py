"""Who may write a checkpoint. Loading a pickle can run code, so only its owner may."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import shlex
import stat
import sys

from drmaapool.checkpoint.notices import warn
from drmaapool.errors import ConfigError

FILE_MODE = 0o644
FOLDER_MODE = 0o755

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_RISK = "Nothing was loaded from it, since loading a pickle can run code."


def make_folder(path: str) -> None:
    """Make a folder and its missing parents, which others cannot write whatever the umask."""
    if not os.path.exists(path):
        make_folder(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, FOLDER_MODE)


def keep_others_from_writing(file: int | os.PathLike[str]) -> None:
    """Take away the group's and others' right to write, if the file system allows it."""
    with contextlib.suppress(OSError):
        if (mode := stat.S_IMODE(os.stat(file).st_mode)) & _OTHERS_WRITE:
            os.chmod(file, mode & ~_OTHERS_WRITE)


def check_owner(path: str, status: os.stat_result) -> None:
    """Refuse anything but a regular file of this user's, or of root's."""
    if not stat.S_ISREG(status.st_mode):
        raise ConfigError(f"The checkpoint {path} is not a regular file. Give a file's path.")
    if status.st_uid not in (os.geteuid(), 0):
        raise ConfigError(
            f"The checkpoint {path} belongs to another user ({_user_name(status.st_uid)}). {_RISK} "
            f"If you trust it, use a copy of your own: install -m 644 {shlex.quote(path)} NEW_PATH"
        )


def check_writers(path: str, fd: int, *, from_first_release: bool) -> None:
    """Refuse an open file that another user owns or could have written.

    Version 0.1 left the mode to the umask, so its files may be their group's, with a warning.
    """
    status = os.fstat(fd)
    check_owner(path, status)
    fix = f"chmod go-w {shlex.quote(path)}"
    by_group = status.st_mode & stat.S_IWGRP and not _is_own_group(fd, status.st_gid)
    if status.st_mode & stat.S_IWOTH or (by_group and not from_first_release):
        raise ConfigError(
            f"The checkpoint {path} can be written by other users "
            f"({stat.filemode(status.st_mode)}). {_RISK} If you trust it, run: {fix}"
        )
    if by_group:
        warn(
            path,
            "is from an earlier drmaapool, which let its group write it. Loading it trusts that "
            f"group. A map that uses it takes that right away, and so does: {fix}",
        )


def _is_own_group(fd: int, gid: int) -> bool:
    """Whether the file's group is this user alone, as on systems with a group for each user."""
    # With an access list, the group's bits stand for all whom the list names.
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and "system.posix_acl_access" in os.listxattr(fd):
            return False
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return gid == user.pw_gid and {group.gr_name, *group.gr_mem} == {user.pw_name}


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
