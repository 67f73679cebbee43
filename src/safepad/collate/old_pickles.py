"""Lets a collator that 0.1.0 pickled be loaded. Such a pickle names two modules that have moved.

pickle imports the collator's own module first, and that imports this one.
"""

import sys

from safepad.model import templates, tokens
from safepad.rows import schema

sys.modules.setdefault("safepad.tokens", tokens)
sys.modules.setdefault("safepad.templates", templates)
sys.modules.setdefault("safepad.core.schema", schema)
