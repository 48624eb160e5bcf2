"""How ``sites`` is read, and which options each site then has."""

import pytest

from drmaapool import ConfigError
from drmaapool.config.options import load_options
from drmaapool.config.site_options import options_of_sites

PROFILES = """
drmaapool:
  profile: uni
  env: {A: file}
  profiles:
    uni: {ssh: me@uni, account: physics, processes: 50, retries: 9, shared_dir: $FAR/x}
    national: {ssh: national, memory: 8GB, env: {B: national}}
    large: {memory: 64GB}
    both: {sites: [uni, national], walltime: 2h}
    named:
      sites:
        first: national
        laptop: {backend: local, processes: 2}
"""


def sites(**given):
    return options_of_sites(load_options(given, for_pool=True))


def test_a_sites_own_options_beat_the_pools_and_no_other_sites_reach_it(configure, monkeypatch):
    configure(PROFILES)
    monkeypatch.setenv("DRMAAPOOL_QUEUE", "long")
    given = ["uni", "national", {"profile": "national", "memory": "1GB", "queue": None}, "local"]
    found = sites(sites=given, processes=100, memory="4GB", env={"C": "argument"})
    assert list(found) == ["uni", "national", "national-2", "local"]
    assert [each.memory / 1024**3 for each in found.values()] == [4, 8, 1, 4]
    assert [each.account for each in found.values()] == ["physics", None, None, None]
    assert [each.ssh for each in found.values()] == ["me@uni", "national", "national", None]
    assert [each.queue for each in found.values()] == ["long", "long", None, "long"]
    assert [each.processes for each in found.values()] == [50, None, None, None]
    assert found["national"].env == {"A": "file", "B": "national", "C": "argument"}
    assert found["uni"].at_site == {"shared_dir": "$FAR/x"}


def test_sites_come_from_a_variable_or_a_file_unless_one_site_is_chosen(configure, monkeypatch):
    configure(PROFILES)
    assert [each.walltime for each in sites(profile="both").values()] == [7200, 7200]
    named = sites(profile="named")
    assert (named["first"].ssh, named["laptop"].processes) == ("national", 2)
    assert not load_options({"profile": "both", "backend": "local"}, for_pool=True).sites
    monkeypatch.setenv("DRMAAPOOL_SITES", "national, slurm,")
    assert list(sites(profile="large")) == ["national", "slurm"]
    for one in ({"backend": "sge"}, {"ssh": "other"}, {"cluster": "tcp://host:1"}):
        assert not load_options({"profile": "large", **one}, for_pool=True).sites
    assert not load_options({"profile": "large"}, for_pool=False).sites
    monkeypatch.setenv("DRMAAPOOL_BACKEND", "inline")
    assert not load_options({"sites": ["uni"]}, for_pool=True).sites


def test_a_mapping_is_named_by_where_it_leads(configure):
    given = [{"ssh": "me@login.example.org"}, {"cluster": "tcp://host:1"}, {"queue": "a"}, {}]
    found = sites(sites=given, walltime="1h", python="$FAR/python", workers_per_job=8, processes=4)
    assert list(found) == ["login.example.org", "dask", "here", "here-2"]
    assert (found["dask"].walltime, found["here"].walltime) == (None, 3600)
    assert found["here"].workers_per_job == 4


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "from 1 to 64 sites"),
        ([{}] * 65, "from 1 to 64 sites"),
        (["uni", "uni"], "lists 'uni' twice"),
        (["natoinal"], "Site natoinal: There is no profile.*Did you mean `national`"),
        ([["uni"]], "must be a profile's name or a mapping"),
        ([{"memroy": "1GB"}], "Site 1: .*Did you mean `memory`"),
        (["uni", {"memory": "much"}], "Site 2: .*memory"),
        ([{"retries": 1}], "`retries` holds for the whole pool"),
        (["both"], "a site cannot have `sites` of its own"),
        (["inline"], "has no workers to add"),
        ([{"cluster": "tcp://host:1", "queue": "a"}], "`queue` needs jobs of the pool's own"),
        ({"backend": "slurm"}, "Put them in a list"),
        ({"a:b": "uni"}, "cannot name a site"),
    ],
)
def test_bad_sites_are_refused(configure, given, message):
    configure(PROFILES.replace("  profile: uni\n", ""))
    with pytest.raises(ConfigError, match=message):
        sites(sites=given)


def test_a_dask_cluster_does_not_silently_go_without_the_pools_env(configure):
    with pytest.raises(ConfigError, match="Site 2: `env` cannot reach a dask cluster"):
        sites(sites=["local", {"cluster": "tcp://host:1"}], env={"A": "a"})
    found = sites(sites=["local", {"cluster": "tcp://host:1", "env": None}], env={"A": "a"})
    assert [each.env for each in found.values()] == [{"A": "a"}, {}]


def test_a_cluster_beside_sites_is_refused(configure):
    with pytest.raises(ConfigError, match="Make the dask cluster one of the sites"):
        sites(sites=["local"], cluster="tcp://host:1")
