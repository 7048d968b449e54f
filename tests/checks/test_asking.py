"""What the checks make of choice_probs, sampling and a thinking budget."""

import re
from contextlib import ExitStack

import pytest

from avlm.checks import preflight
from avlm.checks.cells import Refusals, open_job
from avlm.errors import RefusedError
from avlm.inference.common.models import find_family
from tests.checks.test_preflight import figure, numbers
from tests.support.inputs import hf_row, job_of, run_info, write_rows

OPEN = hf_row("0.mp4", "Why?\n(A) in\n(B) out", evaluation_type="open_ended")
LISTED = hf_row("0.mp4", "Where?\n(A) in\n(B) out", evaluation_type="MCQ")
UNLISTED = hf_row("0.mp4", "In or out?", evaluation_type="mcq")
NO_CHOICES = r"choice_probs True \(from .*\) has no effect, as no row .*open.jsonl has evaluation_type mcq"


@pytest.fixture
def files(tmp_path):
    rows = {"open": [OPEN], "also_open": [OPEN], "mixed": [OPEN, LISTED, UNLISTED, UNLISTED]}
    return {name: write_rows(tmp_path / f"{name}.jsonl", content) for name, content in rows.items()}


@pytest.fixture
def warnings_before_the_queue(job):
    del job["data_path"]

    def warnings(**changes):
        planned = job_of(**job, **{"choice_probs": True} | changes)
        refusals = Refusals(planned)
        with ExitStack() as resources:
            opened = open_job(planned, refusals.guard, find_family, resources, ["model"])
        refusals.refuse_if_any()
        return ["\n".join(warning.message for warning in inputs.warnings) for inputs in opened.values()]

    return warnings


def test_choice_probs_needs_a_multiple_choice_row(warnings_before_the_queue, files):
    with pytest.raises(RefusedError, match=NO_CHOICES):
        warnings_before_the_queue(data_path=files["open"])
    assert warnings_before_the_queue(data_path=files["open"], choice_probs=False) == [""]


def test_a_sweep_needs_one_in_some_file(warnings_before_the_queue, files):
    of_open, of_mixed = warnings_before_the_queue(vary={"data_path": [files["open"], files["mixed"]]})
    assert re.search(NO_CHOICES, of_open)
    assert "no options can be read in 2 multiple-choice rows (line 3, line 4)" in of_mixed
    with pytest.raises(RefusedError, match=NO_CHOICES):
        warnings_before_the_queue(vary={"data_path": [files["open"], files["also_open"]]})


def test_a_sweeps_open_ended_cell_can_be_resumed_alone(warnings_before_the_queue, files, job):
    (cell := job["base_output_dir"] / "infer").mkdir(parents=True)
    run_info(1).write(cell)
    assert re.search(NO_CHOICES, *warnings_before_the_queue(data_path=files["open"], resume=True))


def test_a_long_file_is_read_until_its_first_multiple_choice_row(warnings_before_the_queue, tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "ROWS_PARSED", 1)
    data = write_rows(tmp_path / "long.jsonl", [OPEN, OPEN, UNLISTED, UNLISTED])
    assert "at least 1 multiple-choice row (line 3)" in warnings_before_the_queue(data_path=data)[0]


def test_check_refuses_the_same_sweep_and_counts_each_budgets_own_prompts(check, job, files):
    del job["data_path"]
    budgets = [f"--vary=reasoning_budget={budget}" for budget in ("none", 2)]
    result = check(*budgets, data_path=files["open"], reasoning=True, choice_probs=True)
    assert (result.exit_code, len(re.findall(f"refused: {NO_CHOICES}", result.stdout))) == (2, 2)
    without, told = (numbers(line)[0] for line in re.findall(r"^prompt tokens.*", result.stdout, re.MULTILINE))
    assert told > without
    assert f"one row of {without + job['max_new_tokens']} tokens" in figure(result, "memory a rank")


def test_engines_are_compared_on_greedy_answers_whatever_the_run_asks(check):
    asked = {"temperature": 5, "samples": 2, "reasoning": True, "reasoning_budget": 1, "choice_probs": True}
    result = check("--against=plain", max_inference_samples=1, **asked)
    assert (result.exit_code, figure(result, "same answers")) == (0, "1 of 1"), result.output
