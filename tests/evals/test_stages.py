"""What the pipeline's offline stages write, and what its judge refuses."""

import json
import re
import subprocess
import sys
from collections import Counter, defaultdict

import pytest

from avlm.errors import RefusedError, RunError
from avlm.evals.choices.score import score_by_both_rules, score_folder
from avlm.evals.judge.config import JudgeConfig
from avlm.evals.judge.config_file import prepare_judge
from avlm.evals.judge.recount import recount_folder
from avlm.evals.judge.run import judge_folder
from tests.evals.folders import (
    at_step,
    failed_record,
    old_record,
    open_record,
    read_json,
    read_json_lines,
    record,
    start,
    write_run,
    write_sweep,
)
from tests.evals.test_judge import DETAILS, KEY, SUMMARY, answers, judge
from tests.evals.test_score import MIXED
from tests.launch.site import finish

RESULTS, ROWS = "mcq/mcq_results.json", "mcq/mcq_rows.jsonl"
COUNTS = ("num_infer_failed", "num_parse_failed", "num_correct", "num_incorrect")
OPEN = [
    open_record(0, "10"),
    open_record(1, "7", **{"class": "lob"}),
    open_record(2, "4"),
    open_record(3, ""),
    open_record(4, "refused 1", **{"class": "lob"}),
    open_record(5, "9", truth=""),
    record(6),
]


def recounted_as_the_earlier_tool_does(records):
    def letter(text):
        match = re.match(r"\s*(?:\*\*)?\(([A-Za-z])\)(?:\*\*)?(?:\s|$)", text)
        return match and match[1].upper()

    def keys(counts):
        total = counts.total()
        share = pytest.approx(counts["num_correct"] / total)
        return {"total_mcq_questions": total, "pct_correct": share} | {key: counts[key] for key in COUNTS}

    classes = defaultdict(Counter)
    for row in (row for row in records if row["evaluation_type"] == "mcq"):
        truth, choice, name = letter(row["ground_truth"]), letter(row["prediction"]), row["class"] or "null"
        if row["inference_status"] != "success":
            classes[name]["num_infer_failed"] += 1
        elif truth:
            classes[name]["num_correct" if choice == truth else "num_incorrect" if choice else "num_parse_failed"] += 1
    return keys(sum(classes.values(), Counter())), {name: keys(counts) for name, counts in classes.items()}


def test_the_old_keys_survive_the_earlier_tools_recount_and_ours_stand_beside_them(tmp_path, capsys):
    replies = ["(a) x", "**(A)** x", " **(B) x**", "A", "(A).", "(A)x", "Answer: (A)", "(A)"]
    records = MIXED + [old_record(20 + n, reply, **{"class": f"c{n % 2}"}) for n, reply in enumerate(replies)]
    records += [record(30, "A", "A", **{"class": "bare"}), failed_record(31, ground_truth="", **{"class": "lost"})]
    score_folder(write_run(tmp_path, records))
    careful, careful_rows = read_json(tmp_path / RESULTS), read_json_lines(tmp_path / ROWS)
    score_by_both_rules(tmp_path)

    results, (overall, classes) = read_json(tmp_path / RESULTS), recounted_as_the_earlier_tool_does(records)
    assert {key: results[key] for key in overall} == overall
    assert {name: {key: part[key] for key in overall} for name, part in results["per_class"].items()} == classes
    assert results["careful"] == careful
    assert careful["num_correct"] > results["num_correct"]
    rows = read_json_lines(tmp_path / ROWS)
    assert [row | row.pop("careful") for row in rows] == careful_rows
    assert rows[1]["outcome"] == "unread"
    assert f"careful rule, as `avlm score` reads: {careful['pct_correct']:.1%}" in capsys.readouterr().out


def test_with_nothing_scored_strictly_the_file_is_written_and_the_stage_fails(tmp_path):
    with pytest.raises(RunError, match="The careful rule scores 1 of them"):
        score_by_both_rules(write_run(tmp_path, [record(0, "A", "A"), open_record(1, "x")]), needs_choices=False)
    results = read_json(tmp_path / RESULTS)
    assert (results["pct_correct"], results["careful"]["pct_correct"]) == (0, 1)
    score_by_both_rules(answers(tmp_path, "x"), needs_choices=False)
    with pytest.raises(RunError, match=r"by the strict rule$"):
        score_by_both_rules(tmp_path)


def test_the_earlier_tools_default_config_loads_without_a_word(tmp_path, monkeypatch, capsys):
    values = {
        "base_url": "http://127.0.0.1:1/v1/", "model": "openai/openai/gpt-5.1", "max_workers": 8,
        "api_rate_limit": 0.01, "max_retries": 3, "retry_delay": 5, "request_timeout_seconds": 60,
        "per_entry_timeout_seconds": 180, "stats_only": False, "drop_failed": False,
        "result_fields": "index, id, score, pred, gt, conversation, reasoning, strengths, weaknesses, class",
        "system_prompt": "Tennis.", "system_prompt_deprecated": "Old.", "metadata_mode": "user",
        "metadata_max_chars": 0, "metadata_compact": True, "summary_chunk_max_chars": 450000,
        "summary_max_workers": 4, "summary_request_timeout_seconds": 180,
    }  # fmt: skip
    (path := tmp_path / "default.yaml").write_text(json.dumps(values))
    monkeypatch.setenv("CLIENT_API_KEY", KEY)
    config, key = prepare_judge(str(path), 5)
    assert (config.max_llm_judge_samples, key, capsys.readouterr().err) == (5, KEY, "")
    path.write_text(json.dumps(values | {"prompt_file": "absent.txt"}))
    with pytest.raises(RefusedError, match=r"absent\.txt"):
        prepare_judge(str(path), None)


def test_without_the_judges_packages_a_recount_works_and_the_judge_is_refused(tmp_path, server):
    judge(answers(tmp_path, "7"), server)
    program = """
import pathlib, sys
sys.modules.update(dict.fromkeys(["openai", "tenacity", "aiolimiter", "anyio", "torch"]))
from avlm.evals.judge import config_file, recount
recount.recount_folder(pathlib.Path(sys.argv[1]))
config_file.prepare_judge("judge.yaml", None)
"""
    ended = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert "7.00" in ended.stdout
    assert "RefusedError: the judge needs openai, tenacity" in ended.stderr


def test_a_judge_that_was_asked_and_gave_no_verdict_fails_the_stage(tmp_path, server):
    config = JudgeConfig(base_url=server.url, model="umpire")
    server.behave = lambda call: call.grade() if call.candidate == "7" else call.refuse(400)
    assert judge_folder(answers(tmp_path, ""), config, KEY, needs_a_verdict=True) == 0
    assert judge_folder(answers(tmp_path, "7", "8"), config, KEY, needs_a_verdict=True) == 1
    with pytest.raises(RunError, match=r"no verdict on any answer .* HTTP 400"):
        judge_folder(answers(tmp_path, "8", ""), config, KEY, needs_a_verdict=True)


@pytest.mark.parametrize(
    "settings",
    [{}, {"stats_only": True}, {"drop_failed": True}, {"result_fields": "score"}, {"max_llm_judge_samples": 2}],
)
def test_a_recount_gives_the_file_that_the_judge_wrote(tmp_path, server, settings):
    server.behave = lambda call: call.refuse(400) if "refused" in call.candidate else call.grade()
    judge(write_run(tmp_path, OPEN), server, **settings)
    written = (tmp_path / SUMMARY).read_text()
    for gone in (SUMMARY, "predictions.jsonl"):
        (tmp_path / gone).unlink()
        recount_folder(tmp_path)
        assert (tmp_path / SUMMARY).read_text() == written


def write_earlier_verdicts(folder, listed):
    """Of OPEN's first five rows. `listed` has those in `results`, in order."""
    scores, entries = [10, 7, 4, 0, 0], []
    for place in listed:
        row = OPEN[place]
        entry = {key: row[key] for key in ("index", "id", "class")} | {"pred": row["prediction"], "gt": "A lob."}
        entries.append(entry | {"score": scores[place]} | ({} if scores[place] else {"error": "no"}))
    statistics = {"total_entries": 5, "successful_evaluations": 3, "failed_evaluations": 2, "mean_score": 7.0}
    (folder / "llm_judge").mkdir(exist_ok=True)
    (folder / DETAILS).write_text(json.dumps({"statistics": statistics, "results": entries, "metadata": {}}))


@pytest.mark.parametrize(
    ("listed", "has_predictions", "failed_by_class", "warning"),
    [
        ([4, 2, 0, 3, 1], True, {"lob": 1, "winner": 1}, "the judge failed on 1 of 5"),
        ([4, 2, 0, 3, 1], False, {"lob": 1, "winner": 1}, ""),
        ([2, 0, 1], True, {"lob": 1, "winner": 1}, "the judge failed on 1 of 5"),
        ([2, 0, 1], False, {"lob": 0, "winner": 0}, "2 of 5 rows aren't listed"),
        ([], True, {}, "nothing shows that it is on today's predictions.jsonl"),
    ],
)
def test_a_recount_of_the_earlier_tools_verdicts(tmp_path, listed, has_predictions, failed_by_class, warning):
    write_earlier_verdicts(write_run(tmp_path, OPEN) if has_predictions else tmp_path, listed)
    recount_folder(tmp_path)
    results = read_json(tmp_path / SUMMARY)
    assert [results[key] for key in ("total_judged", "num_success", "num_failed", "mean_score")] == [5, 3, 2, 7]
    assert {name: part["num_failed"] for name, part in results["per_class"].items()} == failed_by_class
    assert warning in " ".join(results["warnings"])
    assert bool(results["ci95"]) == bool(has_predictions and listed)


def test_a_recount_refuses_missing_and_broken_verdicts_and_those_on_other_predictions(tmp_path, server):
    with pytest.raises(RefusedError, match="there are no verdicts"):
        recount_folder(write_run(tmp_path, OPEN))
    judge(tmp_path, server, stats_only=True)
    (tmp_path / SUMMARY).unlink()
    with pytest.raises(RefusedError, match="not on today's"):
        recount_folder(write_run(tmp_path, [open_record(0, "3"), *OPEN[1:]]))
    write_earlier_verdicts(tmp_path, range(5))
    with pytest.raises(RefusedError, match="not on today's"):
        recount_folder(tmp_path)
    (tmp_path / DETAILS).write_text("[]")
    with pytest.raises(RefusedError, match="not a judge's file"):
        recount_folder(tmp_path)
    assert not (tmp_path / SUMMARY).exists()


def test_the_stages_take_a_sweep(tmp_path, server):
    write_sweep(tmp_path, [(at_step(step), [record(0), open_record(1, str(step))]) for step in (1, 2)])
    score_by_both_rules(tmp_path)
    judge_folder(tmp_path, JudgeConfig(base_url=server.url, model="umpire"), KEY)
    (tmp_path / "step_2" / SUMMARY).unlink()
    recount_folder(tmp_path)
    assert [read_json(path)["careful"]["num_correct"] for path in tmp_path.glob(f"*/{RESULTS}")] == [1, 1]
    assert read_json(tmp_path / "step_2" / SUMMARY)["mean_score"] == 2


def test_inference_dir_stands_for_the_folder(tmp_path):
    folder = write_run(tmp_path / "a run: one", [record(0)])
    finish(start("score", INFERENCE_DIR=str(folder)))
    finish(start("report", "--max-clips", 0, INFERENCE_DIR=str(folder)))
    assert {"mcq", "report.html"} <= {path.name for path in folder.iterdir()}
    assert str(folder) in finish(start("merge", INFERENCE_DIR=str(folder)), expect=2).stderr
