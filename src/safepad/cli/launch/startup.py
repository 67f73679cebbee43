"""`safepad run` copies this file to a temporary folder, under the name sitecustomize.py.

The folder is on PYTHONPATH, and safepad-run.pth adds it again where that was replaced. So every
Python that the command starts runs this first. That may be a Python without safepad, so this
imports only what the interpreter has at hand, and waits until the script trains.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from safepad.cli.launch.dry_run import Guards

#: The name of the file in which a Python says that it cannot import safepad.
LACKS_SAFEPAD = "lacks-safepad"
#: The name of the copy of dry_run.py, which only a dry run's folder has.
DRY_RUN_MODULE = "safepad_dry_run"
_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _AfterImport:
    """Lets Python import the modules in `actions` as usual, and then hands each to its action."""

    def __init__(self, actions: dict[str, Callable[[Any], None]]) -> None:
        self._actions = actions

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname not in self._actions:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (
            one.find_spec(fullname, path, target) for one in later if hasattr(one, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            loader: Any = _Loader(spec.loader, self._actions[fullname])
            spec.loader = loader
        return spec


class _Loader:
    def __init__(self, loader: Any, action: Callable[[Any], None]) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._action(module)


def _audit_trainers(module: Any, guards: Guards | None) -> None:
    import functools

    train = module.Trainer.train

    @functools.wraps(train)
    def audited_train(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            from safepad.cli.launch.attach import attached
        except ImportError as error:
            reason = f"{sys.executable} cannot import this release of safepad ({error})"
            with open(os.path.join(_FOLDER, LACKS_SAFEPAD), "w", encoding="utf-8") as file:
                file.write(reason)
            if guards is not None:
                guards.end()
            raise SystemExit(2) from None
        with attached(self, _FOLDER, guards):
            return train(self, *args, **kwargs)

    module.Trainer.train = audited_train


def _watch_imports() -> None:
    guards: Guards | None = None
    actions: dict[str, Callable[[Any], None]] = {}
    if os.path.exists(os.path.join(_FOLDER, f"{DRY_RUN_MODULE}.py")):
        guards = __import__(DRY_RUN_MODULE).Guards(_FOLDER)
        actions = {"torch": guards.guard_torch, "safetensors": guards.guard_safetensors}
    actions["transformers.trainer"] = lambda module: _audit_trainers(module, guards)
    sys.meta_path.insert(0, _AfterImport(actions))
    for name, action in actions.items():
        if name in sys.modules:  # Another package's .pth file has imported it.
            action(sys.modules[name])


def _run_the_hidden_sitecustomize() -> None:
    """Python imports only the first module of that name, and the user may have one."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _watch_imports()
    _run_the_hidden_sitecustomize()
