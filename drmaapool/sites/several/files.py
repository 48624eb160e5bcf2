"""The private folder and the log folder of a pool with several sites, which have their own too."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterable

from drmaapool.backends.local import Local
from drmaapool.config.options import Options
from drmaapool.config.site_options import shared_dir_here
from drmaapool.jobs.folder import Folder, FolderError
from drmaapool.jobs.logs import SITE_LOGS, LogFolder
from drmaapool.jobs.origin import ORIGIN_FILE, describe_origin, describe_script
from drmaapool.jobs.requests import Request
from drmaapool.sites.base import DaskSite, PrivateFolder
from drmaapool.submit import Submitter


class PoolFiles:
    """Through these the command line sees one pool. It can also be steered from a login node."""

    def __init__(self, options: Options, sites: Iterable[str], name: str) -> None:
        self._name = name
        self._remote: dict[str, PrivateFolder] = {}
        self._links: list[str] = []
        self._kept = self._closed = False
        with contextlib.ExitStack() as undo:
            self._folder = Folder(shared_dir_here(options), name)
            undo.callback(shutil.rmtree, self._folder.path, ignore_errors=True)
            self.log = log = LogFolder(options, name)
            undo.callback(log.close)
            origin = describe_origin("pool", log.path, describe_script(), sites=list(sites))
            self._folder.write(ORIGIN_FILE, origin)
            # It submits nothing. It names the driver in the folder, and cleans up if that dies.
            self._helper = Submitter(
                Local(),
                via=None,
                environ=os.environ,
                folder=self._folder.path,
                discard=[log.path] if log.temporary else [],
            )
            undo.pop_all()

    def with_own_logs(self, name: str, options: Options) -> Options:
        """Two sites must not write in one folder, since their jobs' ids may be the same."""
        if options.log_dir is None:
            return options
        return dataclasses.replace(options, log_dir=os.path.join(options.log_dir, SITE_LOGS + name))

    def add_site(self, name: str, options: Options, site: DaskSite) -> None:
        site.log.prefix = f"{name}: "
        link = os.path.join(self.log.path, SITE_LOGS + name)
        if site.log.path not in ("", link) and not self._closed:
            with contextlib.suppress(OSError):
                if os.path.islink(link):  # An earlier pool's, in the same `log_dir`.
                    os.unlink(link)
                os.symlink(site.log.path, link)
                self._links.append(link)
        if site.folder is not None and options.ssh is not None:
            self._remote[name] = site.folder
        elif site.folder is not None:
            origin = describe_origin(
                "site", site.log.path, describe_script(), pool=self._name, site=name
            )
            site.folder.write(ORIGIN_FILE, origin)

    def remove_site(self, name: str) -> None:
        self._remote.pop(name, None)

    def write(self, name: str, content: str) -> None:
        for folder in self._remote.copy().values():
            folder.write(name, content)
        self._folder.write(name, content)

    def take_requests(self) -> list[Request]:
        with contextlib.suppress(FolderError):
            if not os.path.isdir(self._folder.path):
                self._folder.repair()
        folders = [self._folder, *self._remote.copy().values()]
        return [request for folder in folders for request in folder.take_requests()]

    def keep_logs(self) -> None:
        if not (self._kept or self._closed):
            self._kept = True
            self.log.thread.run(lambda: self._helper.keep(self.log.path))

    def close(self) -> None:
        """Call it when the sites have closed. The logs stay if those of any site have."""
        if self._closed:
            return
        for link in self._links:
            if os.path.exists(link):
                self.keep_logs()
            else:
                with contextlib.suppress(OSError):
                    os.unlink(link)
        self._closed = True
        self._folder.close()
        self.log.close()
        self._helper.close()
