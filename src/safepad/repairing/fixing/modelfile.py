"""A Modelfile under which Ollama prompts a model as its own chat template does.

Ollama runs Go templates, not Jinja. So the text around each content is learnt by rendering short
conversations, and is then put to the test on longer ones.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from safepad.chat.conversations import Renderer
from safepad.model.tokens import Tokens
from safepad.repairing.edits import Change
from safepad.repairing.fixing.editing import write_text
from safepad.repairing.fixing.patching import patch_configs
from safepad.saved.saved_files import read_json

_HEADING = "# Written by safepad fix. Run: ollama create NAME -f"
_READ_BY_OLLAMA = (
    *("model*.safetensors", "config.json", "generation_config.json", "tokenizer.model"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)
_SYSTEM, _TURNS = "Zulu", ("Alpha", "Bravo", "Delta", "Kilo", "Lima", "Oscar", "Tango")


class NoModelfile(Exception):
    """No right Modelfile can be written, for the reason given."""


@dataclass(frozen=True)
class _Between:
    """The text that a chat template puts around the contents of a prompt."""

    #: Before the first question, where no system message is given.
    opening: str
    before_system: str
    after_system: str
    before_answer: str
    before_question: str
    #: After the last question.
    closing: str

    def prompt(self, system: str | None, turns: tuple[str, ...]) -> str:
        """What `go_template` renders."""
        text = self.before_system + system + self.after_system if system else self.opening
        for number, content in enumerate(turns):
            before = self.before_answer if number % 2 else self.before_question if number else ""
            text += before + content
        return text + self.closing

    def go_template(self) -> str:
        lines = [
            "{{- if .System }}"
            + _go(self.before_system)
            + "{{ .System }}"
            + _go(self.after_system),
            "{{- else }}" + _go(self.opening) + "{{ end }}",
            '{{- $last := "" }}',
            "{{- range .Messages }}",
            '{{- if eq .Role "user" }}{{ if $last }}' + _go(self.before_question) + "{{ end }}",
            "{{- .Content }}{{ $last = .Role }}",
            '{{- else if eq .Role "assistant" }}' + _go(self.before_answer),
            "{{- .Content }}{{ $last = .Role }}",
            "{{- end }}",
            "{{- end }}",
            '{{- if ne $last "assistant" }}' + _go(self.closing) + "{{ end }}",
        ]
        return "\n".join(lines)


def write_modelfile(folder: Path, tokens: Tokens, stops: list[int]) -> list[Change]:
    """Raises NoModelfile where the template cannot be put in Ollama's form."""
    if not any(folder.glob("model*.safetensors")):
        raise NoModelfile("Ollama imports safetensors, and these weights are .bin files")
    # Ollama puts BOS before every prompt if the tokenizer's config says so.
    adds_bos = read_json(folder / "tokenizer_config.json").get("add_bos_token")
    bos = (tokens.tokenizer.bos_token or "") if adds_bos else ""
    template = _learnt(tokens, bos).go_template()
    texts = [tokens.template.split_marker, *map(tokens.text, stops)]
    penalty = read_json(folder / "generation_config.json").get("repetition_penalty") or 1
    path = folder / "Modelfile"
    before = path.read_bytes().decode(errors="replace") if path.is_file() else None
    if before is not None and not before.startswith(_HEADING):  # It is the user's own.
        path = folder / "Modelfile.safepad"
    lines = [
        f"{_HEADING} {path.name}",
        *_sources(folder),
        f'TEMPLATE """{template}"""',
        *(
            f'PARAMETER stop "{one}"'
            for one in texts
            if one and one.isprintable() and '"' not in one
        ),
        "# A penalty counts against the end-of-turn token too, since the prompt holds it.",
        f"PARAMETER repeat_penalty {float(penalty)}",
    ]
    text, changes = "\n".join(lines) + "\n", _rope_at_the_top(folder)
    patch_configs(folder, changes)
    if text != before:
        write_text(path, text)
        note = "With it, Ollama prompts the model as its chat template does."
        if bos and tokens.template.first_token != tokens.bos:
            note = (
                f"Ollama's prompts will differ from the chat template's: it puts {bos!r} first. If "
                "the model was not trained so, turn add_bos_token off in tokenizer_config.json."
            )
        changes.append(Change(path.name, None, "written", note))
    return changes


def _sources(folder: Path) -> list[str]:
    """Given a folder, Ollama also takes files from its subfolders, such as a run's checkpoints."""
    if not any(folder.glob("*/*.json")) and not any(folder.glob("*/*.safetensors")):
        return ["FROM ."]
    files = [path for pattern in _READ_BY_OLLAMA for path in sorted(folder.glob(pattern))]
    return [f"FROM ./{path.name}" for path in files]


def _rope_at_the_top(folder: Path) -> list[Change]:
    """transformers 5 moved these into rope_parameters. Ollama would silently take its defaults."""
    config = read_json(folder / "config.json")
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" not in rope or "rope_theta" in config:
        return []
    note = "Ollama does not read it from rope_parameters."
    changes = [Change("config.rope_theta", None, rope["rope_theta"], note)]
    if rope.get("rope_type", "default") != "default" and not config.get("rope_scaling"):
        changes.append(Change("config.rope_scaling", None, rope, note))
    return changes


def _learnt(tokens: Tokens, supplied: str) -> _Between:
    """`supplied` is what Ollama itself puts before a prompt."""

    def rendered(system: str | None, turns: tuple[str, ...]) -> str:
        roles = ["system"] * bool(system) + ["user", "assistant"] * len(turns)
        contents = [*filter(None, [system]), *turns]
        chat = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
        return Renderer(tokens, tokens.template_source).prompt(chat).removeprefix(supplied)

    plain = re.split("|".join(_TURNS), rendered(None, _TURNS[:3]))
    if len(plain) != 4:
        raise NoModelfile("its chat template does not write each turn once")
    with_system = re.split(f"{_SYSTEM}|{_TURNS[0]}", rendered(_SYSTEM, _TURNS[:1]))
    # Where a template takes no system message, as Gemma's, that goes before the first question.
    takes_system = len(with_system) == 3
    before_system, after_system = with_system[:2] if takes_system else (plain[0], "\n\n")
    between = _Between(plain[0], before_system, after_system, *plain[1:])
    for system in (None, _SYSTEM) if takes_system else (None,):
        for count in (1, 3, 7):
            if between.prompt(system, _TURNS[:count]) != rendered(system, _TURNS[:count]):
                raise NoModelfile("its chat template writes a turn differently as a chat goes on")
    return between


def _go(text: str) -> str:
    r"""`text` as a Go string, with no quote or line break that could end the Modelfile's TEMPLATE.

    >>> print(_go('say "a"\n'))
    {{ "say \x22a\x22\n" }}
    """
    escaped = (c if c.isprintable() and c != "\\" else ascii(c)[1:-1] for c in text)
    return '{{ "' + "".join(escaped).replace('"', r"\x22") + '" }}'
