"""What `check` and `show` were asked to look at, and the data of it."""

from dataclasses import dataclass
from pathlib import Path

from safepad.files.data.forms import Hints
from safepad.files.data.origins import NoSuchSplit, dataset_origin, unread_files
from safepad.files.data.reading import Data, DataFiles, read_origins
from safepad.files.jobs.trl_config import TrlConfig
from safepad.files.jobs.trl_run import EVAL
from safepad.read.run import TRAIN
from safepad.report.console import counted
from safepad.report.errors import BadInput
from safepad.report.findings import Skip

#: One packed row is made of many, which TRL chooses among this many at a time.
_ROWS_TO_PACK = 1000


@dataclass(frozen=True)
class Job:
    """Each option that is given overrides the config's."""

    model: str
    files: DataFiles
    config_path: Path | None = None
    #: "sft", "dpo", "kto", "reward" or "grpo".
    trainer: str | None = None
    chat_template: str | None = None
    max_length: int | None = None
    trust_remote_code: bool = False
    #: Only this many training rows are needed.
    first_rows: int | None = None
    #: Where to write the training rows as they were read.
    save_rows: Path | None = None

    @property
    def has_data(self) -> bool:
        return bool(self.files.names) or self.config_path is not None


def read_splits(
    job: Job, config: TrlConfig, as_chat: bool, scratch: Path
) -> tuple[dict[str, Data], list[Skip]]:
    """The training set, and the evaluation set if the config asks for one."""
    files = job.files
    loaded = None if files.names else config.own_data()
    text_field = config.values.get("dataset_text_field") or "text"
    hints = Hints(
        files.renamed, files.text_column, as_chat, job.trainer, text_field, loaded is not None
    )
    limit = job.first_rows
    if limit is not None and config.values.get("packing"):
        limit = max(limit, _ROWS_TO_PACK)

    def read(split: str | None) -> Data:
        if loaded is None:
            return read_origins(files.origins(split, scratch), hints, scratch, limit)
        origin = dataset_origin(f"the data that {config.name} names", loaded, split)
        return read_origins([origin], hints, scratch, limit)

    # The config's splits are those of its own data, which --data replaces.
    train_split = files.split or (None if loaded is None else config.train_split)
    splits = {TRAIN: read(train_split)}
    if loaded is not None and not files.renamed and files.text_column is None:
        _require_trls_columns(splits[TRAIN], loaded[train_split].column_names)
    skipped = []
    if config.eval_split is not None and limit is None:
        try:
            splits[EVAL] = read(config.eval_split)
        except NoSuchSplit:
            missing = f"has no split {config.eval_split!r}"
            if loaded is not None:
                raise BadInput(
                    f"{config.name} evaluates, but its data {missing}. Set dataset_test_split, "
                    "test_split_size or eval_strategy there."
                ) from None
            skipped.append(Skip("the eval set", f"--data {missing}"))
    if columns := splits[TRAIN].unread_columns:
        what = f"the column{'s' * (len(columns) > 1)} {', '.join(map(repr, columns))}"
        reason = "not read; pass --column NEW=OLD for text, and use safepad run --dry-run for media"
        skipped.append(Skip(what, reason))
    origins = [origin for data in splits.values() for origin in data.origins]
    if unread := [file for name in files.names for file in unread_files(name, origins)]:
        what = unread[0] + (f" and {counted(len(unread) - 1, 'other file')}" if unread[1:] else "")
        reason = "only one split of a folder is read; pass --split, or name the files themselves"
        skipped.append(Skip(what, reason))
    return splits, skipped


def _require_trls_columns(data: Data, names: list[str]) -> None:
    """safepad converts Alpaca rows and other spellings of a column, but TRL's command does not."""
    if data.form.is_foreign or not set(data.form.columns) <= set(names):
        raise BadInput(
            f"TRL's command cannot read {data.name}, which has the columns {names!r:.300}. Give it "
            f"the columns {list(data.form.columns)}. If your script does so, pass it with --data."
        )
