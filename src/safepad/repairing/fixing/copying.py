"""Copying a model's files into a folder that takes its place whole, or not at all."""

import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from safepad.repairing.edits import Change
from safepad.repairing.fixing.editing import copy_mode
from safepad.saved.saved_files import has_weights, saved_file

#: A folder may hold the model several times: for other programs, or as it was earlier in training.
_OTHER_COPIES = [
    *("*.h5", "*.msgpack", "*.ot", "*.onnx*", "*.tflite", "*.gguf"),
    *("coreml/*", "onnx/*", "openvino/*", "original/*", "consolidated*", "checkpoint-*"),
]


def local_folder(name: str, revision: str | None = None) -> Path:
    """`name` itself, or the files of that hub repository in the cache."""
    if Path(name).is_dir():
        return Path(name).resolve()
    download = partial(snapshot_download, name, revision=revision)
    try:
        folder = Path(download(ignore_patterns=[*_OTHER_COPIES, "pytorch_model*"]))
        return folder if has_weights(folder) else Path(download(ignore_patterns=_OTHER_COPIES))
    except LocalEntryNotFoundError:  # Offline, what transformers once downloaded has to do.
        for filename in ("adapter_config.json", "config.json"):
            if cached := saved_file(name, filename, revision=revision):
                return Path(cached).parent
        raise


def other_copies(folder: Path) -> list[str]:
    """The entries that hold the model once more, such as a GGUF file or a checkpoint."""
    patterns = [pattern.removesuffix("/*") for pattern in _OTHER_COPIES]
    return sorted(path.name for path in folder.iterdir() if _matches(path, patterns))


@dataclass
class Copier:
    #: A dry run links to the files. It is safe to patch those, since `replacing` never writes
    #: through a link.
    links: bool
    #: Folders that may lie inside a source, and are no part of it.
    outside: list[Path]
    left_out: list[Change] = field(default_factory=list)

    def copy(
        self, source: Path, target: Path, only: Sequence[str] = ("*",), without: Sequence[str] = ()
    ) -> None:
        """Copy the entries of `source` that the patterns choose. Links are followed."""
        target.mkdir(exist_ok=True)
        for path in sorted(source.iterdir()):
            if _matches(path, only) and not _matches(path, without):
                self._copy(path, target / path.name, parents=[source.resolve()])

    def _copy(self, path: Path, copy: Path, parents: list[Path]) -> None:
        if path.name == ".git":
            self.leave_out(path, "It is the history of the input.")
        elif path.is_file():
            copy.unlink(missing_ok=True)
            if self.links:
                copy.symlink_to(path.resolve())
            else:
                shutil.copyfile(path, copy)
                copy_mode(path, copy)
        elif not path.is_dir() or any(one.is_relative_to(path.resolve()) for one in parents):
            self.leave_out(path, "It leads to no file, or back to this folder.")
        elif path.resolve() not in self.outside:
            copy.mkdir(exist_ok=True)
            for inner in sorted(path.iterdir()):
                self._copy(inner, copy / inner.name, [*parents, path.resolve()])

    def leave_out(self, path: Path, reason: str) -> None:
        self.left_out.append(Change(str(path), "present", "left out", reason))


def _matches(path: Path, patterns: Sequence[str]) -> bool:
    return any(fnmatch(path.name, pattern) for pattern in patterns)


@contextmanager
def staged(out: Path, dry_run: bool) -> Iterator[Path]:
    """A folder whose files are in `out` once the block has run to its end."""
    # An empty folder is filled and not replaced: it may be a mount point, or the current folder.
    home = None if dry_run else out if out.is_dir() else out.parent
    if home is not None:
        home.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # By default these signals end Python with no clean-up. Under nohup, SIGHUP stays ignored.
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", None)):
            if number is not None and signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, lambda caught, _: sys.exit(128 + caught))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        scratch = stack.enter_context(TemporaryDirectory(prefix=".safepad-", dir=home))
        folder = Path(scratch, "model").resolve()
        folder.mkdir()
        yield folder
        if home == out:
            for path in list(folder.iterdir()):
                path.rename(out / path.name)
        elif home is not None:
            folder.rename(out)
