"""The pipeline and the wrappers on a login node, with no job that really runs."""

import json
import re
import subprocess

import psutil
import pytest

from avlm.config.environment import replaced
from avlm.errors import RefusedError
from avlm.workflow.folder import PipelineFolder, PipelineRecord
from avlm.workflow.plan import plan_pipeline
from tests.evals.folders import at_step, failed_record, open_record, read_json, record, write_run, write_sweep
from tests.launch.site import finish
from tests.support.inputs import hf_row, write_rows
from tests.support.waiting import wait_until
from tests.workflow.playbooks import PIPELINE, training_metrics

SCORING = "judge_summary; MCQ judge,judge_eval"
ROWS = [record(0), record(1, "A"), failed_record(2), open_record(3, "It is 9"), open_record(4, "It is 3")]


def wrapper(top, name):
    return top / f"avlm/evals/scripts/run_{name}.sh"


def test_the_four_wrappers_from_another_folder(site, top, judge):
    run = write_run(top / "out/step", ROWS)
    for name in ("mcq_eval", "qa_llm_judge", "qa_llm_judge_summary"):
        site.run("bash", wrapper(top, name), INFERENCE_DIR="out/step")
    (run / "llm_judge/llm_judge_results.json").unlink()
    site.run(
        "bash", wrapper(top, "qa_llm_judge_eval"), INFERENCE_DIR="playbooks/out/step", CLIENT_API_KEY="", STAGES="?"
    )

    assert training_metrics(run) == {"pct_correct": 1 / 3, "judged": 2, "pct_ge_6": 0.5}
    assert read_json(run / "mcq/mcq_results.json")["careful"]["pct_correct"] == 2 / 3
    assert read_json(run / "llm_judge/llm_judge_results.json")["mean_score"] == 6
    assert "Low scores" in (run / "llm_judge/llm_judge_summary.html").read_text()


def test_the_exit_statuses_are_the_earlier_tools(site, top):
    mcq = wrapper(top, "mcq_eval")
    site.run("bash", mcq, "out", expect=2)
    assert "INFERENCE_DIR is not set" in site.run("bash", mcq, expect=1).stderr
    for folder in (top, site.folder):
        write_run(folder / "out", ROWS)
    assert "give the whole path" in site.run("bash", mcq, INFERENCE_DIR="out", expect=1).stderr
    for words in (["start"], ["--run"], ["--run", ""], ["stop", "a", "b"]):
        assert "usage" in site.run("bash", top / PIPELINE, *words, expect=2).stderr
    assert "STAGES is 'mcq,jugde'" in site.run("bash", top / PIPELINE, STAGES="mcq,jugde", expect=1).stderr
    assert "nothing was stopped" in site.run("bash", top / PIPELINE, "stop", "nowhere", STAGES="bad").stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"INFERENCE_BACKEND": ""}, "needs INFERENCE_BACKEND"),
        ({"INFERENCE_BACKEND": "vllm"}, "not a backend"),
        ({"CLIENT_API_KEY": ""}, "CLIENT_API_KEY is not set"),
        ({"VLM_SCORER_CONFIG": "gone.yaml"}, "gone.yaml"),
        ({"MAX_LLM_JUDGE_SAMPLES": "0"}, "MAX_LLM_JUDGE_SAMPLES is '0'"),
        ({"PIPELINE_POLL_SECONDS": "soon"}, "PIPELINE_POLL_SECONDS is 'soon'"),
        ({"MODEL_PATH": "/no/such/model"}, "does not exist"),
        ({"INFERENCE_DIR": "elsewhere"}, "but inference would write to"),
        ({"PIPELINE_LOG_DIR": "../clip.mp4/logs"}, "check PIPELINE_LOG_DIR"),
        ({"STAGES": "inference,judge_eval"}, "add judge to STAGES"),
        ({"DATA_PATH": "../letters.jsonl"}, "no ground truth begins like"),
        ({"STAGES": "mcq", "INFERENCE_DIR": "~nobody-here/a"}, "no .*/predictions.jsonl"),
        ({"STAGES": "mcq", "INFERENCE_DIR": "../out/old", "ADAPTER_PATH": "/lora"}, "had /lora/step_1"),
        ({"STAGES": "mcq", "INFERENCE_NAME": "old", "MAX_INFERENCE_SAMPLES_SEED": "0"}, "SEED is 0, but"),
        ({"STAGES": "mcq", "INFERENCE_NAME": "old", "ADAPTER_PATH": "/lora/step_2"}, "had /lora/step_1"),
        ({"STAGES": "mcq"}, "no .*/predictions.jsonl"),
        ({"STAGES": "mcq", "CLUSTER_PARAMS": ""}, "no run to score"),
        ({"STAGES": "judge_summary", "INFERENCE_DIR": "out"}, "run the stage judge before"),
    ],
)
def test_what_would_fail_later_is_refused_by_the_plan(site, top, variables, message):
    site.put_on_path("sbatch", "exit 1")
    write_rows(site.folder / "letters.jsonl", [hf_row("clip.mp4", "Who?", "B", evaluation_type="mcq")])
    write_run(site.run_dir.with_name("old"), ROWS, adapter_path="/lora/step_1")
    site.run("true")
    given = {"INFERENCE_BACKEND": "automodel", "AVLM_BASE_REPO_ROOT": str(top), **variables}
    with replaced(site.variables | given), pytest.raises(RefusedError, match=message):
        plan_pipeline()


def test_a_missing_key_and_slurms_refusal_are_told_before_detaching(site, top):
    site.put_on_path("sbatch", "echo Invalid account >&2; exit 1")
    site.variables["INFERENCE_BACKEND"] = "automodel"
    refused = site.run("bash", top / PIPELINE, CLIENT_API_KEY="", expect=1)
    assert "CLIENT_API_KEY is not set" in refused.stderr
    assert site.run("bash", top / PIPELINE, DRY_RUN="1").stdout.startswith("Would run inference, mcq, judge,")
    assert not (top / "avlm/inference/logs").exists()
    refused = site.run("bash", top / PIPELINE, expect=1)
    assert ("Slurm refused the job: Invalid account" in refused.stderr, refused.stdout) == (True, "")


def test_scoring_alone_finds_the_configs_folder_and_outlasts_rows_that_the_judge_fails_on(site, top, judge):
    judge.behave = lambda call: call.refuse(400) if call.candidate == "It is 3" else call.answer()
    write_run(site.run_dir, ROWS[3:], adapter_path="/lora/step_1")
    site.settings["model_path"] = "/deleted/since"
    alike = {"ADAPTER_PATH": "/lora/step_1/model", "MAX_INFERENCE_SAMPLES": "0", "MODEL_PATH": "null"}
    log = site.run("bash", top / PIPELINE, "--run", "logs", STAGES=SCORING, **alike).stdout

    stamped = re.findall(r"^\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\] (.*)", log, re.MULTILINE)
    assert stamped == ["Stage mcq", "Stage judge", "Stage judge_eval", "Stage judge_summary", "Pipeline complete"]
    assert read_json(site.run_dir / "llm_judge/llm_judge_results.json")["num_failed"] == 1
    assert (top / "logs/inference_dir").read_text() == f"{site.run_dir}\n"
    assert not list(top.glob("logs/pipeline.[lp]*"))


def test_a_judge_that_gives_no_verdict_fails_the_pipeline(site, top, judge):
    judge.behave = lambda call: call.refuse(500)
    write_run(site.run_dir, ROWS)
    log = site.run("bash", top / PIPELINE, "--run", "logs", STAGES=SCORING, expect=1).stdout
    assert "Pipeline failed in stage judge" in log
    assert "failed in stage judge" in site.avlm("status", top / "logs", PYTHONPATH="").stdout


def test_a_sweeps_other_cells_are_scored_and_compared_when_one_has_no_answers(site, top):
    sweep = write_sweep(top / "out", [(at_step(1), None), (at_step(2), ROWS)])
    log = site.run("bash", top / PIPELINE, "--run", "logs", STAGES=SCORING, INFERENCE_DIR="out", expect=1).stdout
    other = site.run("bash", top / PIPELINE, STAGES="mcq", INFERENCE_DIR="out", ADAPTER_PATH="/lora/step_3", expect=1)
    assert "had /lora/step_2" in other.stderr
    assert "1 of 2 cells were not scored: step_1" in log
    assert (sweep / "step_2/llm_judge/llm_judge_summary.html").exists()
    assert (sweep / "scores.csv").exists()


def test_a_pipeline_is_stopped_in_the_middle_of_judging_and_has_its_folder_to_itself(site, top, judge):
    judge.behave = lambda call: call.trickle()
    write_run(site.run_dir, ROWS)
    running = site.start("bash", top / PIPELINE, "--run", "logs", STAGES="judge")
    wait_until(lambda: judge.calls)
    second = site.run("bash", top / PIPELINE, STAGES="mcq", PIPELINE_LOG_DIR="logs", expect=1)
    assert "a pipeline is running in" in second.stderr
    site.run("bash", top / PIPELINE, "stop", "logs")
    assert running.poll() == 1
    assert "Pipeline stopped in stage judge" in finish(running, expect=1).stdout


def test_stop_spares_a_process_that_only_has_the_pipelines_number(site, top):
    bystander = site.start("sleep", "60")
    PipelineFolder(top / "logs").write(PipelineRecord(pid=bystander.pid, birth=1))
    (top / "logs/pipeline.pid").write_text(f"{bystander.pid}\n")
    assert "nothing was running" in site.run("bash", top / PIPELINE, "stop", "logs").stderr
    assert psutil.Process(bystander.pid).status() == psutil.STATUS_SLEEPING
    bystander.kill()
    finish(bystander, expect=-9)
    assert json.loads(site.avlm("status", top / "logs", "--json").stdout)["pipelines"][0]["state"] == "dead"


@pytest.mark.parametrize("stopped", ["logs/step_1", "logs"])
def test_a_stop_reaches_a_pipeline_that_is_still_starting_and_no_later_one(site, top, stopped):
    write_run(site.run_dir, ROWS)
    (top / "logs/step_1").mkdir(parents=True)
    command = (top / PIPELINE, "--run", "logs/step_1")
    starting = site.start("bash", "-c", 'read -r; exec bash "$@"', "-", *command, stdin=subprocess.PIPE, STAGES="mcq")
    site.run("bash", top / PIPELINE, "stop", stopped)
    assert "Pipeline stopped" in finish(starting, expect=1).stdout
    assert not (site.run_dir / "mcq").exists()
    site.run("bash", *command, STAGES="mcq")


def test_a_detached_job_gets_the_launch_files_pythonpath_and_not_the_judges_key(site, top):
    sbatch = site.put_on_path("sbatch", 'env >"$0.variables"; echo 41')
    site.put_on_path("squeue", "true")
    site.launch |= {"PYTHONPATH": "/my/libraries", "CLIENT_API_KEY": site.variables.pop("CLIENT_API_KEY")}
    del site.variables["PYTHONPATH"]
    site.run("bash", top / PIPELINE, INFERENCE_BACKEND="automodel", PIPELINE_LOG_DIR="logs")
    site.run("bash", top / PIPELINE, "stop", "logs")
    for given in (sbatch.with_suffix(".variables"), *top.glob("logs/*/job_*/environment.json")):
        assert re.search(r'PYTHONPATH(=|": ")/my/libraries\b(?!:)', given.read_text())
        assert "a-secret-key" not in given.read_text()
