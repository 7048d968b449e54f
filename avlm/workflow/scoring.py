"""The four stages after inference. Each is also a script of its own."""

from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial
from pathlib import Path

from avlm.config.resolve import locate
from avlm.console import say, warn
from avlm.data.dataset import Dataset
from avlm.errors import RefusedError, count
from avlm.evals.choices.letters import read_strictly
from avlm.evals.choices.score import score_by_both_rules
from avlm.evals.judge.config import JudgeConfig
from avlm.evals.judge.config_file import prepare_judge
from avlm.evals.judge.recount import recount_folder
from avlm.evals.judge.results import DETAILS
from avlm.runs.job import JobSpec
from avlm.runs.merge import PREDICTIONS
from avlm.runs.records import MCQ, OPEN_ENDED, clean_evaluation_type
from avlm.runs.sweep import SweepInfo
from avlm.workflow.settings import PipelineSettings, Stage, find_given, read_settings

_JUDGES_FOLDER = Path("avlm/evals/qa_llm_judge")  # in the playbooks' checkout
_DEFAULT_JUDGE = Path("vlm_configs/default.yaml")
_ASK_THE_JUDGE: set[Stage] = {"judge", "judge_summary"}
_READ_VERDICTS: set[Stage] = {"judge_eval", "judge_summary"}


def prepare_scoring(settings: PipelineSettings, folder: Path) -> dict[Stage, Callable[[], None]]:
    """Refuses now what a stage would refuse hours later. All their code is imported, so an upgrade can't reach them."""
    stages = settings.stages
    _require_inputs(stages, folder)
    prepared: dict[Stage, Callable[[], None]] = {
        # A file of open-ended rows alone must get to the judge.
        "mcq": partial(score_by_both_rules, folder, needs_choices=stages == ("mcq",)),
        "judge_eval": partial(recount_folder, folder),
    }
    if _ASK_THE_JUDGE.intersection(stages):
        config, key = prepare_judge(str(_find_judge(settings)), settings.max_llm_judge_samples)
        if settings.judge_venv_path:
            say("note: the judge runs in avlm's own Python, so it has no use for JUDGE_VENV_PATH")
        prepared |= _asking_stages(folder, config, key)
    return {stage: prepared[stage] for stage in stages if stage != "inference"}


def _asking_stages(folder: Path, config: JudgeConfig, key: str) -> dict[Stage, Callable[[], None]]:
    from avlm.evals.judge.run import judge_folder
    from avlm.evals.judge.summary import summarize_folder

    def judge() -> None:
        if failed := judge_folder(folder, config, key, needs_a_verdict=True):
            warn(f"the judge failed on {count(failed, 'row')}")

    return {"judge": judge, "judge_summary": partial(summarize_folder, folder, config, key)}


def _find_judge(settings: PipelineSettings) -> Path:
    if named := settings.vlm_scorer_config:
        candidates = [find_given(named), locate(_JUDGES_FOLDER / named)]
        return next(filter(Path.exists, candidates), candidates[0])
    if not (default := locate(_JUDGES_FOLDER / _DEFAULT_JUDGE)).exists():
        raise RefusedError(
            f"the judge has no config, as there is no {default}. Set VLM_SCORER_CONFIG to a file with base_url and "
            "model, or leave the judge's stages out of STAGES"
        )
    return default


def _require_inputs(stages: Collection[Stage], folder: Path) -> None:
    if "inference" not in stages and SweepInfo.find(folder):
        return  # each cell speaks for itself
    if "inference" not in stages and set(stages) != {"judge_summary"} and not (folder / PREDICTIONS).is_file():
        raise RefusedError(f"there is no {folder / PREDICTIONS}; check INFERENCE_DIR, or run the stage inference")
    if "judge" not in stages and (readers := _READ_VERDICTS.intersection(stages)):
        if "inference" in stages:
            raise RefusedError(f"{min(readers)} needs verdicts on the new answers; add judge to STAGES")
        if not (folder / DETAILS).is_file():
            raise RefusedError(f"there is no {folder / DETAILS}; run the stage judge before {min(readers)}")


def require_scorable_rows(spec: JobSpec) -> None:
    """Refuses an eval file on which the stage mcq would fail once the job is done."""
    for run in {run.data.model_dump_json(): run for run in spec.runs}.values():
        with closing(Dataset(run.data, run.view.preset)) as dataset:
            kinds = set()
            for row in map(dataset.row, range(len(dataset))):
                kinds.add(kind := str(clean_evaluation_type(row.fields.get("evaluation_type"))))
                if kind == MCQ and read_strictly(row.ground_truth):
                    break
            else:
                if MCQ in kinds or OPEN_ENDED not in kinds:
                    lack = "no ground truth begins like `(B) `" if MCQ in kinds else "none has evaluation_type mcq"
                    raise RefusedError(
                        f"the stage mcq would count no row of {run.data.data_path}, as {lack}. Mend the rows, or "
                        "leave mcq out of STAGES and use `avlm score`, which reads more forms"
                    )


def run_stage(stage: Stage) -> None:
    """What a wrapper script does. Variables that were exported for other stages are none of its business."""
    judges = ("VLM_SCORER_CONFIG", "JUDGE_VENV_PATH", "MAX_LLM_JUDGE_SAMPLES") if stage in _ASK_THE_JUDGE else ()
    settings = read_settings(["INFERENCE_DIR", "DRY_RUN", *judges])
    if not settings.inference_dir:
        raise RefusedError(f"INFERENCE_DIR is not set; it names the folder that holds {PREDICTIONS}")
    folder = find_given(settings.inference_dir)
    work = prepare_scoring(settings.model_copy(update={"stages": (stage,)}), folder)[stage]
    if settings.dry_run:
        say(f"would run {stage} on {folder}")
    else:
        work()
