"""From the breaches that a round trip found to a verdict."""

from dataclasses import dataclass

from safepad.chat.breaches import Breach, Cause
from safepad.chat.conversations import Renderer
from safepad.chat.differences import sides
from safepad.chat.round_trip import round_trip
from safepad.chat.trl_templates import fitting_template, starts_answers_as_prompted
from safepad.checks.registry import SYSTEMATIC, Verdict, worst_of
from safepad.checks.remedies import Remedy
from safepad.read.split import Split
from safepad.report.findings import Severity
from safepad.rows.tally import Count

#: The examples of both laws start with this.
TURN_TEMPLATE = """
        tokenizer.add_tokens("<turn>", special_tokens=True)
        model.resize_token_embeddings(len(tokenizer))
        tokenizer.chat_template = (
            "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
            "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
        )"""


@dataclass(frozen=True)
class Wording:
    """How a cause is told. `_verdict` fills in the fields of the texts."""

    message: str
    fix: str
    severity: Severity = "warning"
    #: What ordinary data holds here and there is reported only from this share of the rows.
    least_share: float = 0


def verdict_on(wordings: dict[Cause, Wording], split: Split) -> Verdict | None:
    """The worst of the causes that `wordings` tells of."""
    trip = round_trip(split)
    # A few rows of a plain text may quote the template's markers.
    is_plain = trip.chat_share < SYSTEMATIC
    verdicts = []
    for cause, wording in wordings.items():
        breaches = [one for one in trip.breaches if one.cause is cause]
        if not breaches or (is_plain and cause is not Cause.OTHER_FORMAT):
            continue
        breaches.sort(key=lambda one: one.row.index)
        keys = {one.row.key for one in breaches}
        count = split.count_of(list(keys), trip.rows)
        if count.share >= wording.least_share:
            verdicts.append(_verdict(breaches, count, wording, split))
    return worst_of(verdicts)


def _verdict(breaches: list[Breach], count: Count, wording: Wording, split: Split) -> Verdict:
    first = breaches[0]
    trained, served = ("", "") if first.served is None else sides(first)
    fields = {
        "count": count,
        "holder": first.row.tokens.template_holder,
        "detail": first.detail,
        "served": first.served,
        "surplus": (first.served or "").removeprefix(first.detail),
        "trained": trained.partition("»")[2].partition("«")[0],
        "written": served.partition("»")[2].partition("«")[0],
        "or_template": _or_template(split) if "{or_template}" in wording.fix else "",
    }
    return Verdict(
        wording.severity,
        wording.message.format(**fields),
        Remedy(wording.fix.format(**fields)),
        count,
        [one.row.occurrence(one.place) for one in breaches],
        excerpts=(f"trained  {trained}", f"served   {served}") if trained else (),
    )


def _or_template(split: Split) -> str:
    line = fitting_template(Renderer.of(split), starts_answers_as_prompted, "")
    return f"{line}; or " if line else ""
