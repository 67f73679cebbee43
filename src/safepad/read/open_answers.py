"""Why answers end on no stop token, where the rows or the chat template show it."""

import re

from safepad.model.tokens import Tokens
from safepad.read.split import Split
from safepad.read.text import has_conversations
from safepad.rows.facts import Fact, Occurrence

_TAIL = 24
_WELL_KNOWN_STOP = re.compile(
    r"(</s>|<eos>|\[EOS\]|<end_of_turn>|<\|\w*(end|eo[st])\w*\|>)$", re.IGNORECASE
)


def open_rows(split: Split) -> list[Occurrence]:
    """The sampled rows whose last answer ends on no stop token."""
    rows = [*split.occurrences(Fact.OPEN_SHORTER), *split.occurrences(Fact.OPEN_LONGEST)]
    return sorted(rows, key=lambda row: row.index)


def spelled_stop(split: Split) -> str | None:
    """The stop token's text, if most open rows end on that text in ordinary tokens."""
    rows = open_rows(split)[:32]
    found = [text for row in rows if (text := _stop_text_before(row, split.context.tokens))]
    return found[0] if 2 * len(found) > len(rows) else None


def _stop_text_before(row: Occurrence, tokens: Tokens) -> str | None:
    begin = max(row.position + 1 - _TAIL, int(row.marks.start[row.row]))
    tail = row.marks.rows.ids[begin : row.position + 1].tolist()
    ordinary = [token for token in tail if token not in tokens.added]
    # Some tokenizers decode with spaces between the pieces.
    text = "".join(tokens.decode(ordinary).split())
    for name in (*map(tokens.text, sorted(tokens.stops)), tokens.template.split_marker):
        if name and text.endswith(name):
            return name
    well_known = _WELL_KNOWN_STOP.search(text)
    return well_known[0] if well_known else None


def template_leaves_answers_open(split: Split) -> bool:
    """Whether the rows were made with a chat template that puts nothing after an answer."""
    if not split.context.tokens.template.leaves_answer_open:
        return False
    templated = sum(text.templated for text in split.texts)
    return 2 * templated > len(split.texts) or has_conversations(split.source)


def template_forgets_stop(split: Split) -> bool:
    """Whether the template ends no answer, and the model does not stop at the next role's marker.

    GLM does stop there. SFTTrainer adds that marker to any model's stop ids, so the ids that were
    saved with the model count, where they are known.
    """
    tokens, saved = split.context.tokens, split.run.saved
    stop_ids = tokens.configured if saved is None else saved.stop_ids
    return tokens.template.end_of_turn not in stop_ids and template_leaves_answers_open(split)
