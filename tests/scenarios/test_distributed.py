"""Two real processes on loopback, with gloo."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import kit

pytestmark = [pytest.mark.launches, pytest.mark.xdist_group("two ranks")]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = Path(__file__).with_name("two_ranks.py")
    result = subprocess.run(
        [sys.executable, *launcher, f"--master-port={port}", script, folder],
        env=kit.child_environment(),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    seen = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {name: (seen[0][name], seen[1][name]) for name in seen[0]}


@pytest.mark.parametrize(
    "name",
    [
        *("map", "workers", "stream", "probed", "sharded", "defect on one rank", "late"),
        *("loss corrects", "repaired", "repaired stream", "SFT", "GRPO"),
    ],
)
def test_the_run_is_unchanged_and_reports_once(ranks, name):
    main, other = ranks[name]
    assert main["same"] and other["same"]
    assert main["faults"] == other["faults"] == {}
    assert ["does this model stop?" in line for line in main["lines"]] == [False, True]
    assert other["lines"] == []
    assert main["stop_prob"] == other["stop_prob"]
    assert main["stop_prob"] or name == "GRPO"  # Its completions are all cut.
    assert any("injected" in entry for entry in main["skipped"]) == (name == "defect on one rank")


def test_sharded_weights_are_never_probed(ranks):
    assert ranks["sharded"][0]["skipped"] == [
        f"{what}: the weights are sharded over processes"
        for what in ("attention-leak", "padding-leaks", "token-untrained", "safepad/stop_rate")
    ]


def test_a_callback_on_rank_zero_alone_does_not_hang(ranks):
    assert ranks["rank 0 alone"] == (3, 0)
    assert [entry.partition(":")[0] for entry in ranks["skipped alone"][0]] == [
        "the other processes"
    ]


def test_a_late_rank_is_waited_for(ranks):
    assert [(rank["scanned"], rank["skipped"]) for rank in ranks["late"]] == [(16, []), (16, [])]


@pytest.mark.parametrize("name", ["repaired", "repaired stream"])
def test_only_the_first_rank_prints_a_repair(ranks, name):
    assert ["safepad repair made" in rank["repair"] for rank in ranks[name]] == [True, False]


def test_a_loss_that_passes_its_labels_on_stops_both(ranks):
    for rank in ranks["loss passes on"]:
        assert (rank["raised"], rank["faults"]) == (True, {"stop-masked": "error"})


def test_ranks_share_the_scan(ranks):
    assert [rank["scanned"] for rank in ranks["map"]] == [16, 16]


@pytest.mark.parametrize(
    "name",
    ["bad last row", "bad row on one rank", "bad stream on one rank", "bad row under a loss"],
)
def test_a_fault_that_one_rank_sees_stops_both(ranks, name):
    main, other = ranks[name]
    assert main["raised"] and other["raised"]
    assert main["faults"] == other["faults"] == {"id-out-of-range": "error"}
    assert (len(main["lines"]), len(other["lines"])) == (1, 0)


def test_metrics_are_averaged_over_ranks(ranks, tokenizer):
    real = sum(len(row["input_ids"]) for row in kit.ended(tokenizer)[:8])
    for rank in ranks["averaged"]:
        assert rank["pad_fraction"] == [pytest.approx(1 - real / (8 * 24))]


@pytest.mark.parametrize("wrapper", ["DistributedDataParallel", "sharded_apart"])
def test_a_loop_of_the_users_own(ranks, wrapper):
    for rank, reports in zip(ranks[f"sound {wrapper}"], (1, 0), strict=True):
        assert 0 < rank.pop("stop_prob") < 1
        assert rank == {"same": True, "faults": {}, "complete": True, "reports": reports}
    assert ranks[f"faulty {wrapper}"] == ({"faults": {"stop-masked": "error"}},) * 2
