"""Lets the pickles that releases wrote be loaded, although the classes that they name have moved.

pickle finds a class by its module and its name, so each name that a release stored must go on
leading to something. New pickles name only public classes, and add nothing here.
"""

import sys
from importlib import import_module
from types import ModuleType

from safepad.report.findings import Report


def provide(stand_in: object, *old_names: str) -> None:
    """Make each of `old_names` lead to `stand_in`, if nothing has that name any more."""
    for old_name in old_names:
        path, _, name = old_name.rpartition(".")
        vars(_module(path)).setdefault(name, stand_in)


def _module(path: str) -> ModuleType:
    """The module of this name, or an empty one in its place."""
    try:
        return import_module(path)
    except ModuleNotFoundError:
        _module(path.rpartition(".")[0])
        return sys.modules.setdefault(path, ModuleType(path))


def provide_report_classes() -> None:
    provide(Report, "safepad.render.verification.Verification")
    provide(Report, "safepad.render.where_it_stops.RuntimeReport")
    provide("{}: {}".format, "safepad.report.skip.Skip", "safepad.report.skip.Defect")
