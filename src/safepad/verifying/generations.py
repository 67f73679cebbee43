"""What a model or a server wrote when it was asked, as plain data."""

from dataclasses import dataclass, field
from enum import Enum, auto

from safepad.model.tokens import Tokens
from safepad.report.findings import Report
from safepad.saved.runtimes import SavedModel

#: Samples are drawn at this temperature. Greedy decoding would hide a weak stop token.
TEMPERATURE = 0.7

FAULTY_SHARE = 0.25
LOW_STOP_PROB = 0.05


class End(Enum):
    """How a sample ended. The values are shown to users."""

    STOPPED = "stopped"
    PASSED_STOP = "ran past its stop token"
    NEXT_TURN = "invented the next turn"
    LOOP = "looped"
    #: The model was still writing, and nothing was wrong with what it wrote.
    LIMIT = "reached the token limit"
    #: The sample's text is then the server's reason.
    FAILED = "the server failed"


class Templating(Enum):
    """What is done to a prompt before the model reads it."""

    AS_ASKED = auto()
    #: The server applies no chat template to a conversation.
    MISSING = auto()
    #: The server applies its chat template to plain text too.
    AROUND_TEXT = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Generation:
    """One sample, up to the point at which its end was known."""

    prompt: str
    #: Special tokens are included, as far as they can be seen.
    text: str
    end: End
    #: In tokens.
    length: int
    #: It stopped before it wrote a word.
    is_empty: bool = False
    #: The stop token that it stopped at or ran past. A server may show its id, its text or neither.
    stop_id: int | None = None
    stop_text: str | None = None
    #: The pad, UNK, BOS and reserved tokens that it holds.
    stray_tokens: tuple[str, ...] = ()


@dataclass(frozen=True)
class Generations:
    """All that `verify` saw."""

    samples: tuple[Generation, ...]
    max_new_tokens: int
    #: None for a server, of which only the replies can be seen.
    tokens: Tokens | None = None
    #: The model as stock code loads it. None for a server, and for a whole model in memory.
    saved: SavedModel | None = None
    #: The prompts were safepad's own, which call for a few words.
    has_own_prompts: bool = False
    #: The mean probability of a stop token at the end of the reference answers, if there were any.
    stop_prob: float | None = None
    #: The mean length of those answers, in tokens.
    reference_length: float = 0.0
    #: The stop token that the encoded prompts end in, if they do.
    prompt_stop: int | None = None
    #: Some samples did not stop, and the output row of the end-of-turn token was never trained.
    stop_is_untrained: bool = False
    #: The name of a setting in the generation config that keeps the model from stopping.
    blocking_setting: str | None = None
    templating: Templating = Templating.AS_ASKED
    is_seq2seq: bool = False
    #: What was found in the model's folder and in the data, with no sample.
    of_files: Report = field(default_factory=Report)

    def that(self, *ends: End) -> list[Generation]:
        """The samples that ended in one of these ways."""
        return [sample for sample in self.samples if sample.end in ends]

    def share(self, samples: list[Generation]) -> float:
        return len(samples) / len(self.samples)

    @property
    def stop_rate(self) -> float:
        return self.share(self.that(End.STOPPED))
