"""What keeps each Python of a dry run from training, and from overwriting a saved model.

`safepad run --dry-run` copies this file beside startup.py. That may run in a Python without
safepad, so this imports only the standard library.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import time
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

#: Every guarded process holds this file open, which is how the supervisor knows it.
GUARDED = "guarded"
#: This file tells the supervisor to end the run. It holds the reason, or nothing after an audit.
END = "end"

_WEIGHTS = re.compile(r".*\.(safetensors|gguf|ckpt|pt|pth|distcp)|.*model.*\.bin")
_BESIDE_WEIGHTS = re.compile(r"((adapter|generation)_)?config\.json|tokenizer.*|chat_template\..*")


def ask_to_end(folder: str, reason: str) -> None:
    draft = os.path.join(folder, f"{END}-{os.getpid()}")
    with suppress(OSError):  # The supervisor also ends a run whose folder is gone.
        with open(draft, "w", encoding="utf-8", errors="replace") as file:
            file.write(reason)
        os.replace(draft, os.path.join(folder, END))


class Guards:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        #: An audit may need the gradients of the first step.
        self.allows_gradients = False
        self._began = os.fstat(os.open(os.path.join(folder, GUARDED), os.O_RDONLY)).st_mtime
        sys.addaudithook(self._on_event)

    def end(self, reason: str = "") -> NoReturn:
        """Wait to be killed. An exit would run `finally` blocks, and a shell's next command."""
        try:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            time.sleep(0.3)  # A launcher or `tee` has yet to pass on what was printed.
            ask_to_end(self._folder, reason)
            time.sleep(30)
        finally:
            os._exit(3)

    def guard_torch(self, torch: Any) -> None:
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        register_optimizer_step_pre_hook(lambda *_: self._end_training())
        # A loop may also apply its gradients by hand, with no optimizer.
        for name in ("backward", "grad"):
            _call_first(torch.autograd, name, self._on_gradients)
        _call_first(torch, "save", self._on_save)

    def guard_safetensors(self, safetensors: Any) -> None:
        _call_first(safetensors, "serialize_file", self._on_save)

    def _on_gradients(self, *args: Any, **kwargs: Any) -> None:
        if not self.allows_gradients:
            self._end_training()

    def _end_training(self) -> NoReturn:
        self.end(
            "the command began to train with no audit, so it was ended. safepad run audits in "
            "Trainer.train(). In a loop of your own, use safepad.watch(model, tokenizer)."
        )

    def _on_save(self, *args: Any, **kwargs: Any) -> None:
        """torch and safetensors write from compiled code, for which Python raises no event."""
        self._protect(args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename")))

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & (os.O_WRONLY | os.O_RDWR):
                self._protect(args[0])
        elif event == "os.remove":
            self._protect(args[0])
        elif event == "os.rename":
            self._protect(args[0])
            self._protect(args[1])
        elif event == "shutil.rmtree":
            for folder, _, names in os.walk(os.fsdecode(args[0])):
                for name in names:
                    self._protect(os.path.join(folder, name))

    def _protect(self, path: Any) -> None:
        """What the command itself wrote during this run is its own to change."""
        with suppress(OSError, TypeError, ValueError):  # There is no such file, or it is no path.
            path = os.path.abspath(os.fsdecode(path))
            if _is_part_of_a_model(path) and os.stat(path).st_mtime < self._began:
                self.end(
                    f"the command was about to overwrite or remove {path}, so it was ended. Give "
                    "it a new output folder for the dry run."
                )


def _is_part_of_a_model(path: str) -> bool:
    folder, name = os.path.split(path)
    # pip removes Python's own .pth files there.
    if folder.endswith(("site-packages", "dist-packages")):
        return False
    names = os.listdir(folder) if _BESIDE_WEIGHTS.fullmatch(name) else [name]
    return any(map(_WEIGHTS.fullmatch, names))


def _call_first(module: Any, name: str, check: Callable[..., None]) -> None:
    function = getattr(module, name)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return function(*args, **kwargs)

    setattr(module, name, checked)
