"""What `safepad fix` says: what it changed, what it measured, and what it did not cure."""

import shlex

from safepad.api.checking import checked
from safepad.files.data.reading import DataFiles
from safepad.files.jobs.job import Job
from safepad.repairing.fixing.folder import FixRequest, FixResult
from safepad.repairing.fixing.teaching import SAMPLES, Refit
from safepad.report.errors import BadInput


def account_of(request: FixRequest, result: FixResult) -> list[str]:
    lines = [*map(str, result.changes)] or [
        "Nothing needs repair." if result.refit is None else "No setting needs repair."
    ]
    lines += result.notes
    if result.refit is not None:
        lines += ["", *_measures(result.refit), "", _verdict(result.refit)]
    if request.dry_run:
        return [*lines, "Nothing was written (--dry-run)."]
    return [*lines, *_faults_left(request), f"Wrote {request.out}."]


def _measures(refit: Refit) -> list[str]:
    sides = {"before": refit.before, **({"refitted": refit.after} if refit.after else {})}
    table = {
        f"On {refit.kept_back} rows that were kept back": list(sides),
        "  chance of stopping where the answer ends": [
            f"{one.chances.at_end:.2f}" for one in sides.values()
        ],
        "  chance of stopping early": [f"{one.chances.early:.2f}" for one in sides.values()],
        "  sampled answers that stop": [
            f"{round(one.stopped * SAMPLES)} of {SAMPLES}" for one in sides.values()
        ],
    }
    return [f"{name:<44}" + "".join(f"{cell:>10}" for cell in row) for name, row in table.items()]


def _verdict(refit: Refit) -> str:
    if refit.after is None:
        return "The model stops already, so its weights were kept."
    if refit.changes:
        done = f"The stop token's row was refitted on {refit.fitted_on} rows"
    else:
        done = f"A refitted row {refit.after.flaw_beside(refit.before)}, so the weights were kept"
    if refit.stops:
        return f"{done}. The model stops."
    return (
        f"{done}. The model still does not stop. Give more rows, whole and in the format that it "
        "was trained on; or train again, with safepad.repair(trainer)."
    )


def _faults_left(request: FixRequest) -> list[str]:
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
