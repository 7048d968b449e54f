"""A stand-in for a checkout of the playbooks: its layout, and its watcher's way of calling the pipeline."""

import json

from avlm.workflow.link import PIPELINE, our_scripts

SUITE = PIPELINE.with_name("run_inference_eval_suite.sh")
# Each module's name, and one that it imports.
THEIR_MODULES = {
    "avlm.training.automodel.dataset": "avlm.utils.paths",
    "avlm.utils.paths": "os",
    "avlm.quantization.calibrate": "avlm.inference.common.utils.video_io",
    "avlm.evals.mcq.eval_mcq": "avlm.inference.common.utils.json_io",
    "avlm.evals.qa_llm_judge.run_qa_llm_judge": "avlm.inference.common.utils.json_io",
    "avlm.inference.common.utils.json_io": "json",
    "avlm.inference.common.utils.video_io": "os",
    "avlm.inference.common.models.nemotron_omni_mbridge": "avlm.inference.common.models.base",
    "avlm.inference.common.models.base": "os",
    "avlm.inference.common.run_inference": "os",  # the one that ours replaces
}
WATCHER = "avlm/utils/inference_validation_watcher.sh"
_WATCHER = rf"""
set -u
pids=()
for step in "$@"; do
  logs=$LOGS_DIR/inference_validation/pipelines/step_$((step + 1))
  mkdir -p "$logs"
  (
    export INFERENCE_BACKEND=automodel INFERENCE_CONFIG=$INFERENCE_VALIDATION_INFERENCE_CONFIG num_nodes=1 \
      INFERENCE_NAME=step_$((step + 1)) BASE_OUTPUT_DIR=$INFERENCE_VALIDATION_OUTPUT_DIR/inference_outputs \
      ADAPTER_PATH=$CHECKPOINT_DIR/epoch_0_step_$step STAGES=inference,mcq,judge,judge_eval
    export AVLM_INFERENCE_EXPLICIT_ENV_KEYS="INFERENCE_BACKEND INFERENCE_CONFIG num_nodes INFERENCE_NAME \
      BASE_OUTPUT_DIR ADAPTER_PATH STAGES"
    bash "$REPO_ROOT/{PIPELINE}" --run "$logs"
  ) >"$logs/pipeline.log" 2>&1 &
  echo $! >"$logs/pipeline.pid"
  pids+=($!)
done
for pid in "${{pids[@]}}"; do wait "$pid" || exit; done
"""


def write_playbooks(top):
    files = {f"{name.replace('.', '/')}.py": f"import {needed}\nTHEIRS = 1\n" for name, needed in THEIR_MODULES.items()}
    files |= {script: f"echo their {script.name}\n" for script in our_scripts()}
    files |= {"avlm/inference/common/utils/_inference_lib.sh": "exit 99\n", WATCHER: _WATCHER}
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    return top


def write_default_judge(top, url, **more):
    path = top / "avlm/evals/qa_llm_judge/vlm_configs/default.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"base_url": url, "model": "mock", "retry_delay": 0, "max_retries": 2, **more}))


def training_metrics(run_dir):
    """What their metrics program reads after a pipeline's exit 0."""
    results = json.loads((run_dir / "llm_judge/llm_judge_predictions.json").read_text())["results"]
    scores = [result["score"] for result in results if not result.get("error")]
    accuracy = json.loads((run_dir / "mcq/mcq_results.json").read_text())["pct_correct"]
    return {
        "pct_correct": float(accuracy),
        "judged": len(scores),
        "pct_ge_6": sum(s >= 6 for s in scores) / len(scores),
    }
