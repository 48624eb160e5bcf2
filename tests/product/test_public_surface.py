"""What is public stays. A line may be added to ``surface.txt``, and none taken out."""

import dataclasses
import inspect
from pathlib import Path

import drmaapool
from drmaapool import checkpoint, notebook, status
from drmaapool.cluster.job import Job
from drmaapool.options import ClusterOptions, PoolOptions
from drmaapool.pool import executor, failed_items, front, report, results

SNAPSHOT = Path(__file__).with_name("surface.txt")

RETURNED = [
    *(checkpoint.UnknownItem, checkpoint.StoredFailure),
    *(results.AsyncResult, results.IMapIterator, executor.Future, Job, report.Report),
    *(report.ItemFailure, report.Escalation, report.ResourceUse, report.Stretch),
    *(report.Run, report.MapReport, report.ErrorGroup, report.SlowItem),
    *(status.Status, status.MapStatus, status.RunningItems, status.SiteStatus),
    failed_items.Failure,
]


def call(name, function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


def members(kind):
    if dataclasses.is_dataclass(kind):
        yield from (f"{kind.__name__}.{field.name}" for field in dataclasses.fields(kind))
    ours = [base for base in kind.__mro__ if base.__module__.startswith("drmaapool")]
    for name in {name for base in ours for name in vars(base) if not name.startswith("_")}:
        member, full_name = getattr(kind, name), f"{kind.__name__}.{name}"
        yield call(full_name, member) if inspect.isfunction(member) else full_name


def command_line():
    from drmaapool.cli import build_parser

    (commands,) = (action for action in build_parser()._actions if action.choices)
    for name, parser in commands.choices.items():
        for action in parser._actions:
            yield from (f"drmaapool {name} {flag}" for flag in action.option_strings)


def surface():
    for name in drmaapool.__all__:
        value = getattr(drmaapool, name)
        ours = inspect.isfunction(value) or inspect.isfunction(value.__init__)
        yield call(name, value) if ours and name != "Backend" else name
        if name in ("SubmitError", "WorkerStartError"):
            yield name  # They were first listed without a signature.
        if inspect.isclass(value):
            yield from members(value)
    for kind in RETURNED:
        yield from members(kind)
    for keywords in (ClusterOptions, PoolOptions, front.MapOptions):
        yield from (f"{keywords.__name__}: {name}" for name in keywords.__annotations__)
    yield call("notebook.form", notebook.form)
    yield from command_line()


def test_the_public_surface_is_the_snapshot():
    assert sorted(set(surface())) == SNAPSHOT.read_text().splitlines()
