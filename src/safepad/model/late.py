"""Stand-ins for the libraries that take seconds to import. Each is imported at its first use.

`safepad --help` and `safepad explain` import every check, and must answer at once. So a module
that a check imports takes torch, transformers and datasets from here.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["datasets", "torch", "transformers"]


class _ImportedOnUse:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    import datasets
    import torch
    import transformers
else:
    datasets, torch, transformers = map(_ImportedOnUse, __all__)
