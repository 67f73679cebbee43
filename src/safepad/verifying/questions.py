"""What `verify` asks: its own prompts, the user's prompts, or the rows of a data set."""

from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

from safepad.model.templates import is_conversation
from safepad.read.example import example_in
from safepad.report.errors import BadInput

#: Each calls for a short answer, so that a sound model is soon done.
OWN_PROMPTS = (
    "Name the capital of Japan in one sentence.",
    "What is the opposite of hot? Be brief.",
    "Rewrite in the past tense: I walk home.",
    "Repeat this sentence: The sky is blue.",
    "Rewrite in the future tense: We eat lunch.",
)
#: The default limits on a sample's length. A model that reasons first gets the last of them.
NEW_TOKENS, MOST_NEW_TOKENS, REASONING_TOKENS = 256, 1024, 2048

#: A text, the turns of a conversation, or token ids.
Prompt = str | list[Any]


@dataclass(frozen=True)
class Question:
    """A prompt, and the reference answer if there is one. Each is text, turns or token ids."""

    prompt: Prompt
    answer: Prompt | None = None
    #: The row that it came from, which may give tools and options to the chat template.
    row: Mapping[str, Any] = field(default_factory=dict)
    #: `prompt` holds the answer too, as a `text` or an `input_ids` column does.
    is_whole: bool = False


@dataclass(frozen=True)
class Request:
    """What `verify` was asked to do."""

    prompts: list[Prompt]
    #: Reads the data. Its argument says whether the model takes conversations.
    read_rows: Callable[[bool], list[Question]]
    samples: int
    max_new_tokens: int | None

    def prompts_beside(self, rows: list[Question]) -> list[Prompt]:
        """safepad's own prompts are used where the user gave neither prompts nor rows."""
        return self.prompts if self.prompts or rows else list(OWN_PROMPTS[: self.samples])


def as_prompts(prompts: Any) -> list[Prompt]:
    """A list of texts and conversations, from one of them or from several."""
    if prompts is None:
        return []
    given = [prompts] if isinstance(prompts, str) else list(prompts)
    if is_conversation(given, ("role",)):
        given = [given]
    for number, prompt in enumerate(given):
        if not prompt or not (isinstance(prompt, str) or is_conversation(prompt, ("role",))):
            raise ValueError(
                f"prompts[{number}] is {prompt!r:.60}. Give each prompt as text, or as a list of "
                "{'role': ..., 'content': ...} turns."
            )
    return given


def as_user(prompt: Prompt) -> list[Any]:
    """
    >>> as_user("Hello")
    [{'role': 'user', 'content': 'Hello'}]
    """
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def repeated(items: list[Any], samples: int) -> list[Any]:
    """Each item is asked at least once, and they take turns until there are `samples`.

    >>> repeated(["a", "b"], 3), repeated(["a", "b"], 1)
    (['a', 'b', 'a'], ['a', 'b'])
    """
    return list(islice(cycle(items), max(samples, len(items))))


def token_limit(reference_lengths: list[int]) -> int:
    """Half as much again as the longest reference answer, within the default limits.

    >>> token_limit([]), token_limit([20, 400])
    (256, 600)
    """
    return min(max(max(reference_lengths, default=0) * 3 // 2, NEW_TOKENS), MOST_NEW_TOKENS)


def questions_in(dataset: Iterable[Any], count: int) -> list[Question]:
    """`count` rows, spread over the data set where its size is known, and else its first."""
    if isinstance(dataset, str | Mapping) or not isinstance(dataset, Iterable):
        raise BadInput(
            f"dataset is a {type(dataset).__name__}. Give the rows of one split, as a Dataset or "
            "a list of dicts."
        )
    rows: Iterable[tuple[int, Any]] = enumerate(islice(dataset, count))
    if isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and len(dataset) > count:
        places = (step * len(dataset) // count for step in range(count))
        rows = [(place, dataset[place]) for place in places]
    questions = [_question(number, row) for number, row in rows]
    if not questions:
        raise BadInput("The data is empty. Give data with at least one row.")
    return questions


def _question(number: int, row: Any) -> Question:
    row = {"text": row} if isinstance(row, str) else row
    if isinstance(row, Mapping):
        row = {name: one.tolist() if hasattr(one, "tolist") else one for name, one in row.items()}
        example = example_in(row)
        prompt, answer = example.exchange if example else ("", None)
        if prompt:
            return Question(prompt, answer, row)
        if row.get("input_ids"):
            return Question(list(row["input_ids"]), row=row, is_whole=True)
        if answer:
            return Question(answer, row=row, is_whole=True)
    raise BadInput(
        f"Row {number} of the data is {row!r:.60}, which holds no prompt. Give rows with prompt "
        "and completion, messages, text or input_ids."
    )
