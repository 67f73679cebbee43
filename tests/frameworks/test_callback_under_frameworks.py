"""Tiny models, trained by LLaMA-Factory and ms-swift themselves with the callback."""

import json
from pathlib import Path

import kit_frameworks
import pytest

#: LLaMA-Factory cuts a stream into as many shards as there are workers.
STREAM = {"streaming": True, "dataloader_num_workers": 1}
HEALTHY = {
    "llamafactory": {
        "sft": {},
        "lora": {"finetuning_type": "lora", "gradient_accumulation_steps": 2},
        "neat packing": {"neat_packing": True, "cutoff_len": 128},
        "stream": STREAM,
        "pretraining": {"stage": "pt", "dataset": "texts", "cutoff_len": 32},
        "dpo": {"stage": "dpo", "dataset": "pairs"},
    },
    "swift": {
        "sft": {},
        "lora": {"tuner_type": "lora", "gradient_accumulation_steps": 2},
        "one row a batch": {"per_device_train_batch_size": 1},
        "stream": {"streaming": True},
        "dpo": {"rlhf_type": "dpo", "dataset": "pairs.jsonl"},
    },
}
#: The settings of each faulty run, and the finding that it must get.
FAULTY = {
    "llamafactory": {
        "masked": ({"masks_stops": True}, "stop-masked", "error"),
        "masked stream": ({"masks_stops": True, **STREAM}, "stop-masked", "error"),
        "cut": ({"cutoff_len": 20}, "stop-truncated", "warning"),
        # Positions start anew in each document, but a mask of ones lets it read the others.
        "packing": ({"packing": True, "cutoff_len": 128}, "padding-leaks", "warning"),
    },
    "swift": {
        "masked": ({"masks_stops": True}, "stop-masked", "error"),
        "masked stream": ({"masks_stops": True, "streaming": True}, "stop-masked", "error"),
        "cut": ({"max_length": 26, "truncation_strategy": "right"}, "stop-truncated", "warning"),
    },
}


def names_in(table):
    return [(framework, name) for framework, cases in table.items() for name in cases]


@pytest.fixture(scope="module")
def result_of(tmp_path_factory):
    """A framework takes long to import, so one process trains all of its cases."""
    folder, results = tmp_path_factory.mktemp("frameworks"), {}
    kit_frameworks.write_model_and_data(folder)

    def result(framework, name):
        if framework not in results:
            cases = HEALTHY[framework] | {key: one[0] for key, one in FAULTY[framework].items()}
            cases = {key: kit_frameworks.SETTINGS[framework] | one for key, one in cases.items()}
            (folder / "cases.json").write_text(json.dumps(cases))
            script, output = Path(__file__).with_name("inside_framework.py"), f"{framework}.json"
            command = ["python", script, framework, "cases.json", output]
            ended = kit_frameworks.run(framework, command, folder)
            assert ended.returncode == 0, ended.stderr[-4000:]
            results[framework] = json.loads((folder / output).read_text())
        seen = results[framework][name]
        assert "crash" not in seen, seen["crash"]
        return seen

    return result


def faults_in(seen):
    findings = seen["report"]["findings"]
    return {one["code"]: one["severity"] for one in findings if one["severity"] != "info"}


@pytest.mark.parametrize(("framework", "name"), names_in(HEALTHY))
def test_a_healthy_run_is_read_silent_and_unchanged(result_of, framework, name):
    seen = result_of(framework, name)
    assert faults_in(seen) == {}
    assert seen["report"]["complete"] and seen["report"]["coverage"][0]["sampled"] > 0
    assert set(seen["report"]["measures"]) == {"stop_prob", "stop_rate"}
    assert (seen["steps"], seen["same"]) == (3, True)


@pytest.mark.parametrize(("framework", "name"), names_in(FAULTY))
def test_a_fault_is_named_and_an_error_stops_the_run(result_of, framework, name):
    seen, (_, code, severity) = result_of(framework, name), FAULTY[framework][name]
    assert faults_in(seen).get(code) == severity
    assert (seen["stopped"], seen["steps"]) == ((True, 0) if severity == "error" else (False, 3))
