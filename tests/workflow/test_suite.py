"""What a suite's file means, and what keeps a suite from starting."""

import shlex

import pytest

from avlm.config.environment import replaced
from avlm.errors import RefusedError
from avlm.evals.comparison.gather import gather
from avlm.workflow.folder import PipelineFolder, PipelineRecord
from avlm.workflow.suite import plan_suite
from avlm.workflow.suite_file import read_suite
from tests.evals.folders import skilled, write_run
from tests.workflow.playbooks import PIPELINE, SUITE

TWO_RUNS = """
suite_name: spring
num_nodes: 1
NCCL_DEBUG: INFO
runs:
  - {INFERENCE_NAME: 400, MODEL_PATH: a, RESUME: true}
  - {INFERENCE_NAME: b, MODEL_PATH: b, num_nodes: 2, NCCL_DEBUG: null, BASE_OUTPUT_DIR: mine}
"""


def read(tmp_path, text, **variables):
    (tmp_path / "suite.yaml").write_text(text)
    with replaced({"SUITE_CONFIG": "suite.yaml", "AVLM_BASE_REPO_ROOT": str(tmp_path), **variables}):
        return read_suite()


def values(suite, key):
    return [variables.get(key) for variables in suite.runs.values()]


def test_a_variable_beats_a_runs_key_which_beats_the_suites(tmp_path):
    suite = read(tmp_path, TWO_RUNS)
    assert values(suite, "INFERENCE_NAME") == ["400", "b"]
    assert values(suite, "num_nodes") == ["1", "2"]
    assert values(suite, "NCCL_DEBUG") == ["INFO", None]
    assert values(suite, "BASE_OUTPUT_DIR") == ["avlm/inference/outputs/suites/spring", "mine"]
    suite = read(tmp_path, TWO_RUNS, num_nodes="4", suite_name="autumn")
    assert values(suite, "num_nodes") == ["4", "4"]
    assert values(suite, "BASE_OUTPUT_DIR")[0] == "avlm/inference/outputs/suites/autumn"


def test_inherited_variables_lose_to_the_file(tmp_path):
    inherited = {"num_nodes": "4", "suite_name": "autumn", "MODEL_PATH": "c", "NCCL_DEBUG": "WARN"}
    suite = read(tmp_path, TWO_RUNS, AVLM_INFERENCE_EXPLICIT_ENV_KEYS="DATA_PATH", **inherited)
    assert (suite.name, values(suite, "MODEL_PATH"), values(suite, "NCCL_DEBUG")) == (
        "spring",
        ["a", "b"],
        ["INFO", None],
    )
    assert {"DATA_PATH", "MODEL_PATH", "RESUME"} < set(suite.runs["400"]["AVLM_INFERENCE_EXPLICIT_ENV_KEYS"].split())


@pytest.mark.parametrize(
    ("old", "new", "variables", "message"),
    [
        ("NAME: b", "NAME: ' 400'", {}, "runs 1 and 2 are both named 400"),
        ("INFERENCE_NAME: b,", "", {}, "run 2: INFERENCE_NAME is not set"),
        ("NAME: b", "NAME: ../b", {}, "the name of one folder"),
        ("suite_name: spring", "", {}, "suite_name is not set"),
        ("MODEL_PATH: b", "model_path: b", {}, "did you mean MODEL_PATH"),
        ("MODEL_PATH: b", "LORA_PATH: b", {}, "did you mean ADAPTER_PATH"),
        ("MODEL_PATH: b", "VIDEO_FPS: 4", {}, "goes in the run's config"),
        ("MODEL_PATH: b", "STAGE: mcq", {}, "did you mean STAGES"),
        ("MODEL_PATH: b", "MODEL_PATH: [b]", {}, "should be one value"),
        ("MODEL_PATH: b", "PIPELINE_LOG_DIR: b", {}, "can't be set here"),
        ("runs:", "runs: []\n_old:", {}, "runs should list"),
        ("", "", {"INFERENCE_NAME": "all"}, "would put all runs in one folder"),
        ("", "", {"MODEL_PATH": "left over"}, "would replace a in"),
        ("num_nodes: 1", "INFERENCE_CONFIG: mine", {"INFERENCE_CONFIG": "left over"}, "would replace mine in"),
    ],
)
def test_a_file_that_would_mislead_is_refused(tmp_path, old, new, variables, message):
    with pytest.raises(RefusedError, match=message):
        read(tmp_path, TWO_RUNS.replace(old, new), **variables)


def test_the_template_has_only_known_keys():
    with replaced({"SUITE_CONFIG": "avlm/inference/common/suites/test_inference_eval_suite.yaml"}):
        assert values(read_suite(), "MAX_INFERENCE_SAMPLES") == ["1000"] * 3


def test_no_run_starts_if_one_is_refused(site, top):
    write_run(top / "avlm/inference/outputs/suites/spring/400", skilled(3))
    (top / "suite.yaml").write_text(TWO_RUNS)
    site.run("bash", top / SUITE, "suite.yaml", expect=2)
    refused = site.run("bash", top / SUITE, SUITE_CONFIG="suite.yaml", STAGES="mcq", expect=1)
    assert f"no run was started.\nb: there is no {top}/mine/b/predictions.jsonl" in refused.stderr
    assert not (top / "avlm/inference/logs").exists()


def test_a_suite_scores_existing_folders_under_names_of_its_own(top):
    run = write_run(top / "old", skilled(3))
    text = "{suite_name: s, STAGES: mcq, runs: [{INFERENCE_NAME: baseline, INFERENCE_DIR: old}]}"
    (top / "avlm/inference/automodel/slurm/launch_local.yaml").write_text("CACHE_DIR: /path/to/cache")
    assert [planned.pipeline.inference_dir for planned in plan_suite(read(top, text))] == [run]
    by_name = read(top, "{suite_name: s, STAGES: mcq, BASE_OUTPUT_DIR: ., runs: [INFERENCE_NAME: old]}")
    assert [planned.pipeline.inference_dir for planned in plan_suite(by_name)] == [run]


def test_a_run_whose_pipeline_is_alive_is_not_started_twice(site, top):
    site.put_on_path("sbatch", "exit 1")
    site.run("true")
    text = "{suite_name: s, STAGES: inference, INFERENCE_BACKEND: automodel, runs: [INFERENCE_NAME: a]}"
    PipelineFolder(top / "avlm/inference/logs/suites/s/a/run_1").write(PipelineRecord(host="another login node"))
    with replaced({"AVLM_BASE_REPO_ROOT": str(top)}):
        with pytest.raises(RefusedError, match="a: its pipeline is still running"):
            plan_suite(read(top, text, **site.variables))
        assert plan_suite(read(top, text, **site.variables, RESUME="1")) == []


def test_a_suite_that_is_stopped_while_it_starts_submits_no_more(site, top):
    stop = shlex.join(["bash", str(top / PIPELINE), "stop", "avlm/inference/logs/suites/s"])
    asked = "until [ -e avlm/inference/logs/suites/s/stop_requested ]; do sleep 0.1; done"
    site.put_on_path("sbatch", f"{stop} >/dev/null 2>&1 &\n{asked}; echo 41")
    site.put_on_path("squeue", "true")
    (top / "suite.yaml").write_text("{suite_name: s, runs: [INFERENCE_NAME: a, INFERENCE_NAME: b]}")
    ended = site.run("bash", top / SUITE, SUITE_CONFIG="suite.yaml", INFERENCE_BACKEND="automodel", expect=1)
    assert "b: the suite was stopped" in ended.stderr
    assert not (top / "avlm/inference/logs/suites/s/b").exists()


def test_a_folder_of_runs_is_compared_with_those_that_are_not_done_named(tmp_path):
    for step in (100, 20):
        write_run(tmp_path / f"step_{step}", skilled(step // 10))
    (tmp_path / "step_300/status").mkdir(parents=True)
    (tmp_path / "notes").mkdir()
    comparison = gather([tmp_path])
    assert ([run.name for run in comparison.runs], comparison.absent) == (
        ["step_20", "step_100"],
        {"step_300": "not started"},
    )
