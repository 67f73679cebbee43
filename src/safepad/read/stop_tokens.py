"""Which token a run teaches the model to stop on."""

from safepad.model.objective import Objective
from safepad.read.evidence import Evidence
from safepad.read.prompt_encoder import FROM_CONVERSATIONS


def expected_stop(evidence: Evidence) -> int | None:
    """The token that should end a reply, where there are no labels to show it."""
    if evidence.run.settings.objective is Objective.ONLINE_RL:
        chats = any(FROM_CONVERSATIONS in split.batch_names for split in evidence.splits)
        return written_for(evidence.tokens.template.end_of_turn, evidence) if chats else None
    return None if evidence.splits else evidence.tokens.reply_end


def written_for(token: int | None, evidence: Evidence) -> int | None:
    """A model that was taught EOS for its end of turn goes on writing EOS, until labels undo it."""
    tokens, has_labels = evidence.tokens, evidence.run.settings.objective is Objective.LABELS
    is_end_of_turn = token is not None and token == tokens.template.end_of_turn
    return tokens.reply_end if is_end_of_turn and not has_labels else token


def trained_stop(evidence: Evidence) -> int | None:
    """The stop token on which most training rows end."""
    if evidence.run.settings.objective is Objective.ONLINE_RL:
        expected = expected_stop(evidence)
        return evidence.tokens.eos if expected is None else expected
    stops = [stop for split in evidence.labelled_splits[:1] for stop in split.closing_tokens]
    return written_for(stops[0], evidence) if stops else None


def knows_generation(evidence: Evidence) -> bool:
    """Whether there is a model with a generation config, which says where it stops."""
    return getattr(evidence.model, "generation_config", None) is not None
