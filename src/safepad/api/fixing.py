"""What `safepad fix` says: what it changed, what it measured, and what it did not cure."""

import shlex

from safepad.api.checking import checked
from safepad.files.data.reading import DataFiles
from safepad.files.jobs.job import Job
from safepad.repairing.fixing.folder import Request, Result
from safepad.repairing.fixing.teaching import Lesson
from safepad.report.errors import BadInput


def account_of(request: Request, result: Result) -> list[str]:
    lines = [*map(str, result.changes)] or [
        "Nothing needs repair." if result.lesson is None else "No setting needs repair."
    ]
    lines += result.notes
    if result.lesson is not None:
        lines += ["", *_measures(result.lesson), "", _verdict(result.lesson)]
    elif result.writes_text:
        lines.append(
            "The model was not run. If it never learnt to write its stop token, it still does not "
            "stop: safepad verify tells, and fix --data FILE cures that."
        )
    if request.dry_run:
        return [*lines, "Nothing was written (--dry-run)."]
    return [*lines, *_faults_left(request), f"Wrote {request.out}."]


def _measures(lesson: Lesson) -> list[str]:
    sides = {"before": lesson.before, **({"refitted": lesson.after} if lesson.after else {})}
    table = {
        f"On {lesson.kept_back} rows that were kept back": list(sides),
        "  chance of stopping where the answer ends": [
            f"{one.chances.at_end:.2f}" for one in sides.values()
        ],
        "  chance of stopping early": [f"{one.chances.early:.2f}" for one in sides.values()],
        "  sampled answers that stop": [
            f"{round(one.stopped * lesson.samples)} of {lesson.samples}" for one in sides.values()
        ],
    }
    return [f"{name:<44}" + "".join(f"{cell:>10}" for cell in row) for name, row in table.items()]


def _verdict(lesson: Lesson) -> str:
    if lesson.after is None:
        return "The model stops already, so its weights were kept."
    if lesson.changes:
        done = f"The stop token's row was refitted on {lesson.fitted_on} rows"
    else:
        done = f"A refitted row {lesson.after.flaw_beside(lesson.before)}, so the weights were kept"
    if lesson.stops:
        return f"{done}. The model stops."
    return (
        f"{done}. The model still does not stop. Give more rows, whole and in the format that it "
        "was trained on; or train again, with safepad.repair(trainer)."
    )


def _faults_left(request: Request) -> list[str]:
    job = Job(str(request.out), DataFiles(()), trust_remote_code=request.trust_remote_code)
    try:
        report, _ = checked(job, frozenset())
    except BadInput as error:
        return [f"The result could not be checked. {error}"]
    left = [one for one in report.findings if one.reaches("warning")]
    lines = [f"Not cured: {one.code}. {one.message}" for one in left]
    return (
        [*lines, f"For the remedies, run: safepad check {shlex.quote(job.model)}"] if left else []
    )
