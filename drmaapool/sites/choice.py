"""Which kind of site a pool's options ask for."""

from __future__ import annotations

from drmaapool.backends.registry import INLINE
from drmaapool.config.options import Options
from drmaapool.sites.base import DaskSite
from drmaapool.sites.inline import InlineSite
from drmaapool.sites.own_jobs import OwnJobs


def open_site(options: Options) -> DaskSite:
    """Open the site. Set its ``listener``, and then call its ``start``."""
    if options.backend == INLINE:
        return InlineSite(options)
    if options.sites:
        from drmaapool.sites.several.site import SeveralSites

        return SeveralSites(options, open_site)
    if options.ssh is not None:
        from drmaapool.sites.over_ssh import OverSsh

        return OverSsh(options)
    if options.cluster is None:
        return OwnJobs(options)
    from drmaapool.sites.shared import SharedCluster

    return SharedCluster(options)
