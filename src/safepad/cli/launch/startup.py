"""`safepad run` copies this file to a folder on PYTHONPATH, under the name sitecustomize.py.

Every Python that the command starts then runs it first. That may be a Python without safepad, so
this imports only what the interpreter has at hand, and waits until the script trains.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: The name of the file in which a Python says that it cannot import safepad.
LACKS_SAFEPAD = "lacks-safepad"
_FOLDER = os.path.dirname(os.path.abspath(__file__))
_TRAINER = "transformers.trainer"


class _TrainerFinder:
    """Lets Python import `transformers.trainer` as usual, and then wraps `Trainer.train`."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname != _TRAINER:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (
            one.find_spec(_TRAINER, path, target) for one in later if hasattr(one, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec is not None:
            loader: Any = _TrainerLoader(spec.loader)
            spec.loader = loader
        return spec


class _TrainerLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        module.Trainer.train = _audited(module.Trainer.train)


def _audited(train: Any) -> Any:
    import functools

    @functools.wraps(train)
    def audited_train(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            from safepad.cli.launch.attach import attached
        except ImportError as error:
            reason = f"{sys.executable} cannot import this release of safepad ({error})"
            with open(os.path.join(_FOLDER, LACKS_SAFEPAD), "w", encoding="utf-8") as file:
                file.write(reason)
            raise SystemExit(2) from None
        with attached(self, _FOLDER):
            return train(self, *args, **kwargs)

    return audited_train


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
    sys.meta_path.insert(0, _TrainerFinder())
    _run_the_hidden_sitecustomize()
