"""avlm compare: its tables, its warnings and scores.csv. And score and judge on a sweep's folder."""

import csv
import shutil

import pytest

import avlm
from avlm.errors import RefusedError, RunError
from avlm.evals.choices.score import score_folder
from avlm.evals.compare import compare_folders
from avlm.evals.comparison.gather import gather
from avlm.evals.comparison.steps import find_series
from avlm.evals.judge.config import JudgeConfig
from avlm.evals.judge.results import SUMMARY
from avlm.evals.judge.run import judge_folder
from tests.evals.folders import (
    QUESTION,
    at_step,
    failed_record,
    open_record,
    read_json,
    record,
    skilled,
    start,
    write_run,
    write_sweep,
)
from tests.evals.test_judge import judge
from tests.launch.site import finish
from tests.support.inputs import hf_row, write_clip, write_rows
from tests.support.steps import save_steps

PARTIAL = {"name": "predictions.partial.jsonl", "rows": 40}


def compare(*folders, **options):
    """The lines of scores.csv, by run."""
    report = compare_folders(folders, max_clips=0, **options)
    with report.with_name("scores.csv").open(encoding="utf-8-sig", newline="") as file:
        return {line["run"]: line for line in csv.DictReader(file)}


def column(lines, name):
    return [line[name] for line in lines.values()]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def curves(*folders):
    """Each series' base, and its steps with the rows that each mended and broke."""
    comparison = gather(folders)
    return {
        series.name: (
            series.base and series.base.run.name,
            [(point.step, point.change and point.change[1:]) for point in series.points],
        )
        for series in find_series(comparison.rankings[0], comparison.rows)
    }


def judge_sweep(folder, server):
    return judge_folder(folder, JudgeConfig(base_url=server.url, model="umpire", api_rate_limit=0), "key")


def scored(*scores):
    return [open_record(2 * number, str(score)) for number, score in enumerate(scores)]


def test_the_command_names_each_sets_best_and_those_within_noise_in_80_columns_without_torch(tmp_path):
    rights = {"seen": {10: 0, 900: 39, 1000: 40}, "unseen": {10: 0, 900: 40, 1000: 2}}
    cells = [
        (
            {"adapter_path": f"/lora/epoch_2_step_{step}", "data_path": f"/{name}.jsonl"},
            skilled(right, question=f"{name}? {QUESTION}"),
        )
        for name, by_step in rights.items()
        for step, right in by_step.items()
    ]
    terminal = {"TTY_COMPATIBLE": "1", "NO_COLOR": "1", "TERM": "dumb", "COLUMNS": "80"}
    done = finish(
        start("compare", write_sweep(tmp_path, cells), "--max-clips=0", PYTHONPROFILEIMPORTTIME="1", **terminal)
    )
    lines = done.stdout.splitlines()
    assert lines[-4:] == [
        "best accuracy on seen: epoch_2_step_1000 at 100.0%",
        "  within noise of it: epoch_2_step_900",
        "best accuracy on unseen: epoch_2_step_900 at 100.0%",
        "  every other ranked run is worse",
    ]
    assert any(line.split()[:2] == ["epoch_2_step_900", "97.5%"] and line.endswith("within noise") for line in lines)
    assert max(map(len, lines)) <= 80
    assert "warning:" not in done.stderr
    assert " torch\n" not in done.stderr
    assert f"report: {tmp_path}/report.html" in done.stderr


def test_a_real_sweep_is_one_set_whatever_its_cells_are_shown(tmp_path, native, capsys):
    clips = [write_clip(tmp_path / f"{seed}.mp4", frames=4, sound=False, seed=seed) for seed in range(2)]
    data = write_rows(tmp_path / "seen.jsonl", [hf_row(clip, QUESTION, "A", evaluation_type="mcq") for clip in clips])
    vary = {"adapter_path": ["none", *save_steps(tmp_path / "lora", [9, 10])], "text_only": [False, True]}
    small = {"max_new_tokens": 1, "device": "cpu", "decode_workers": 1}
    folder = avlm.run(model_path=native, data_path=data, vary=vary, base_output_dir=tmp_path, **small).predictions
    capsys.readouterr()
    lines = compare(folder)
    assert "differs" not in capsys.readouterr().err
    assert column(lines, "eval_set") == ["seen"] * 6
    assert column(lines, "step") == ["", "", "9", "9", "10", "10"]
    assert [base for base, _ in curves(folder).values()] == ["none,text_only=false", "none,text_only=true"]
    loose = sorted(folder.glob("*,text_only=false"))
    assert curves(*loose).keys() == {"lora"}
    assert curves(*loose)["lora"][0] == "none,text_only=false"


def test_replies_are_read_afresh_by_one_rule_and_score_files_are_left_alone(tmp_path):
    terse = write_run(tmp_path / "runs/terse", [record(0), record(1, "(B) the receiver")])
    wordy = write_run(tmp_path / "runs/wordy", [record(0, "I think the answer is A."), record(1, "the server")])
    score_folder(wordy, strict=True)
    before = files_in(tmp_path / "runs")
    assert column(compare(terse, wordy, output_dir=tmp_path / "new/out"), "accuracy") == ["0.5", "1.0"]
    strictly = compare(terse, wordy, strict=True, output_dir=tmp_path / "new/out")
    assert [(line["accuracy"], line["rule"]) for line in strictly.values()] == [("0.5", "strict"), ("0.0", "strict")]
    assert files_in(tmp_path / "runs") == before


def test_differences_are_paired_by_row_and_widen_with_the_number_of_runs(tmp_path):
    """The two runs' own intervals overlap, and the second lists its rows backwards."""
    best, behind = skilled(120, rows=200), skilled(100, rows=200)[::-1]
    runs = [write_run(tmp_path / f"run_{number}", behind if number else best) for number in range(6)]
    pair, many = compare(*runs[:2]), compare(*runs)
    assert float(pair["run_1"]["accuracy_high"]) > float(pair["run_0"]["accuracy_low"])
    assert column(pair, "accuracy_standing") == ["best", "worse"]
    assert pair["run_1"]["accuracy_vs_best"] == many["run_1"]["accuracy_vs_best"] == "-0.1"
    assert float(many["run_1"]["accuracy_vs_best_high"]) > float(pair["run_1"]["accuracy_vs_best_high"])


def test_settings_that_differ_without_being_varied_are_named(tmp_path, capsys):
    def cell(step, weights, **settings):
        return at_step(step), skilled(9), {"info": {"fingerprints": {"weights": weights}}, **settings}

    compare(write_sweep(tmp_path, [cell(1, "old", batch_size=2), cell(2, "new", video_fps=4, batch_size=8)]))
    assert [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")] == [
        "warning: the content of model_path differs without being varied: old (in step_1), new (in step_2)",
        "warning: video_fps differs without being varied: 2.0 (in step_1), 4 (in step_2)",
    ]
    assert "<b>video_fps</b>" in (tmp_path / "report.html").read_text()


def test_cells_without_all_their_rows_are_named_and_not_ranked(tmp_path, capsys):
    records = [skilled(20), skilled(21), skilled(10, rows=10), None, None, skilled(40), skilled(40)]
    cells = [(at_step(step), rows, PARTIAL if step == 3 else {}) for step, rows in enumerate(records, start=1)]
    write_sweep(tmp_path, cells, errors={"step_5": "its adapter is cut short"})
    (tmp_path / "step_6/predictions.jsonl").unlink()
    (tmp_path / "step_7/predictions.jsonl").write_text("{")
    lines, printed = compare(tmp_path), capsys.readouterr()

    assert column(lines, "accuracy_standing") == ["within noise", "best", "not ranked", "", "", "", ""]
    assert column(lines, "state") == ["whole", "whole", "partial", *["no scores"] * 4]
    causes = ["not started", "given up: its adapter is cut short", "unfinished; `avlm merge`", "unreadable: "]
    for name, cause in zip(list(lines)[3:], causes, strict=True):
        assert lines[name]["problem"].startswith(cause)
        assert f"no scores for {name}: {cause}" in printed.err
    assert printed.out.endswith("have a score: step_3\nwithout scores: step_4; step_5; step_6; step_7\n")
    assert [step for step, _ in curves(tmp_path)["lora"][1]] == [1, 2]


def test_rows_that_failed_in_one_run_alone_are_pointed_out(tmp_path, capsys):
    cells = [(at_step(failed), [*map(failed_record, range(failed)), *skilled(40)[failed:]]) for failed in (2, 30)]
    compare(write_sweep(tmp_path, cells))
    printed = capsys.readouterr()
    assert "no answer, which counts as wrong: 30 in step_30; 2 in step_2\n" in printed.out
    assert "rows failed that other runs answered, and count against their runs: 28 in step_30\n" in printed.err


def test_runs_on_other_rows_are_ranked_apart_though_their_file_has_one_name(tmp_path, capsys):
    sizes = {"a": 40, "b": 40, "c": 30}
    runs = [write_run(tmp_path / name, skilled(30, rows), data_path="/seen.jsonl") for name, rows in sizes.items()]
    lines = compare(*runs)
    assert column(lines, "eval_set") == ["seen", "seen", "seen (2)"]
    assert column(lines, "accuracy_standing") == ["best", "within noise", "no rival"]
    assert "share 30 rows, but are ranked apart" in capsys.readouterr().err


def test_a_sweeps_eval_files_are_ranked_apart_though_their_rows_look_alike(tmp_path, capsys):
    rights = {("seen", 1): 10, ("seen", 2): 30, ("blurred", 1): 39, ("blurred", 2): 5}
    cells = [(at_step(step, data_path=f"/{name}.jsonl"), skilled(right)) for (name, step), right in rights.items()]
    base = write_run(tmp_path / "base", skilled(6), data_path="/blurred.jsonl")
    lines = compare(write_sweep(tmp_path / "sweep", cells), base)
    assert column(lines, "eval_set") == ["seen", "seen", "blurred", "blurred", "blurred"]
    assert column(lines, "accuracy_standing") == ["worse", "best", "best", "worse", "worse"]

    compare(*(write_run(tmp_path / name, skilled(6), info={"fingerprints": {"data": name}}) for name in "ab"))
    assert "a and b read eval files that differ, but are ranked together" in capsys.readouterr().err


def test_a_cell_that_holds_another_run_has_no_scores(tmp_path):
    held = [{"adapter_path": "/moved/step_1", "video_fps": 2.0}, {"adapter_path": None}, {"video_fps": 4.0}]
    cells = [(at_step(step, video_fps="2"), skilled(9), settings) for step, settings in enumerate(held, start=1)]
    assert column(compare(write_sweep(tmp_path, cells)), "problem") == [
        "",
        "its folder holds another run, whose adapter_path is none",
        "its folder holds another run, whose video_fps is 4.0",
    ]


def test_a_loose_run_hides_no_difference_within_a_sweep(tmp_path, capsys):
    cells = [(at_step(step), skilled(9), {"model_path": f"/base_{step}"}) for step in (1, 2)]
    compare(write_sweep(tmp_path / "sweep", cells), write_run(tmp_path / "base", skilled(6), model_path="/base_1"))
    assert "model_path differs without being varied" in capsys.readouterr().err


def test_whoever_cannot_write_still_gets_the_conclusion_and_the_warnings(tmp_path, capsys):
    write_sweep(tmp_path, [(at_step(1), skilled(9), {"video_fps": 4}), (at_step(2), skilled(10))])
    (tmp_path / "scores.csv").mkdir()
    with pytest.raises(RunError, match="can't write to"):
        compare(tmp_path)
    printed = capsys.readouterr()
    assert "step_2 at 25.0%" in printed.out
    assert "video_fps differs" in printed.err


def test_with_nothing_to_rank_it_says_why(tmp_path):
    with pytest.raises(RefusedError, match=r"no run in .* has predictions yet: step_1 \(not started\)"):
        compare(write_sweep(tmp_path / "queued", [(at_step(1), None)]))
    with pytest.raises(RunError, match="`avlm judge` has scored no open-ended one"):
        compare(write_sweep(tmp_path / "open", [(at_step(1), scored(5)), (at_step(2), scored(6))]))


def test_users_text_stays_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", "+x", "-x", "@x", " =x", 'a,"b"\nç']
    lines = compare(*(write_run(tmp_path / name, skilled(3 - bool(place), 4)) for place, name in enumerate(names)))
    assert list(lines) == ["'=1+1", "'+x", "'-x", "'@x", "' =x", 'a,"b"\nç']
    assert lines["'+x"]["accuracy_vs_best"] == "-0.25"
    assert (tmp_path / "=1+1/scores.csv").read_text(encoding="utf-8").startswith("\ufeff")


@pytest.fixture
def courts(tmp_path):
    def rows(right):
        fields = [
            {"metadata": {"court": court}, "set": 10 if court else 9} for court in ("clay", "clay", "grass", None)
        ]
        return [record(number, "A" if number in right else "B", **own) for number, own in enumerate(fields)]

    return write_sweep(tmp_path, [(at_step(1), rows({0, 3})), (at_step(2), rows({0, 1, 2}))])


def test_by_splits_on_any_field_and_on_keys_of_metadata(courts, capsys):
    lines = compare(courts, by=["metadata.court", "set"])
    parts = ["metadata.court=clay", "metadata.court=grass", "metadata.court=null", "set=9", "set=10"]
    assert [key for key in lines["step_1"] if key.endswith("]")] == [f"accuracy[{part}]" for part in parts]
    assert [lines["step_1"][f"accuracy[{part}]"] for part in parts] == ["0.5", "0.0", "1.0", "1.0", "0.333333"]
    assert "accuracy by metadata.court" in capsys.readouterr().out
    assert "Accuracy by metadata.court" in (courts / "report.html").read_text()


@pytest.mark.parametrize(
    ("field", "mend"),
    [("court", "did you mean metadata.court"), ("metadata.cort", "did you mean metadata.court"), ("zz", "they have")],
)
def test_by_refuses_a_field_that_no_record_has(courts, field, mend):
    with pytest.raises(RefusedError, match=f"--by {field}: no record has a value for it; {mend}"):
        compare(courts, by=[field])
    assert not (courts / "scores.csv").exists()


def test_judges_scores_are_ranked_only_under_one_judge_and_on_enough_rows(tmp_path, server, capsys):
    scores = {1: 2, 2: 9, 3: 10, 4: 10, 5: 10}
    write_sweep(tmp_path, [(at_step(step), scored(*[score] * 20)) for step, score in scores.items()])
    for step, settings in {1: {}, 2: {}, 3: {"max_llm_judge_samples": 5}, 4: {"model": "other"}}.items():
        judge(tmp_path / f"step_{step}", server, **settings)
    capsys.readouterr()
    lines, said = compare(tmp_path), capsys.readouterr().err
    assert column(lines, "judge_score") == ["2.0", "9.0", "10.0", "10.0", ""]
    assert column(lines, "judge_score_standing") == ["worse", "best", "not ranked", "no rival", ""]
    assert "different judges or prompts" in said
    assert "step_5: not judged" in said


def test_a_run_does_not_win_because_the_judge_failed_on_its_bad_answer(tmp_path, server, capsys):
    server.behave = lambda call: call.refuse(400) if call.candidate == "1" else call.grade()
    write_sweep(tmp_path, [(at_step(1), scored(1, 8, *[9] * 8)), (at_step(2), scored(2, 9, *[9] * 8))])
    assert judge_sweep(tmp_path, server) == 1
    lines = compare(tmp_path)
    assert column(lines, "judge_score") == ["8.888889", "9.0"]
    assert column(lines, "judge_score_standing") == ["within noise", "best"]
    assert "is ranked on the 9 rows that have a score in every ranked run" in capsys.readouterr().err


def test_a_curve_for_each_other_setting_goes_by_step_and_counts_the_rows_that_changed(tmp_path):
    rights = {0: {0}, 100: {1, 2, 3}, 20: {0, 1}}
    cells = [
        (at_step(step, video_fps=fps), skilled(right if fps == "2" else 0, rows=4))
        for step, right in rights.items()
        for fps in "24"
    ]
    assert curves(write_sweep(tmp_path, cells)) == {
        "video_fps=2": ("none,video_fps=2", [(20, (1, 0)), (100, (2, 1))]),
        "video_fps=4": ("none,video_fps=4", [(20, (0, 0)), (100, (0, 0))]),
    }


def test_curves_are_named_after_a_varied_video_root(tmp_path):
    cells = [(at_step(step, video_root=root), skilled(9)) for step in (1, 2) for root in ("/sharp", "/blurred")]
    assert list(curves(write_sweep(tmp_path, cells))) == ["video_root=sharp", "video_root=blurred"]


def test_score_takes_a_sweep_and_a_cell_without_predictions_stops_no_other(tmp_path):
    write_sweep(tmp_path, [(at_step(1), skilled(10)), (at_step(2), None), (at_step(3), skilled(30))])
    with pytest.raises(RefusedError, match="1 of 3 cells were not scored: step_2"):
        score_folder(tmp_path)
    results = sorted(tmp_path.glob("*/mcq/mcq_results.json"))
    assert [read_json(path)["pct_correct"] for path in results] == [0.25, 0.75]
    with pytest.raises(RefusedError, match="--baseline is for one run"):
        score_folder(tmp_path, baseline=tmp_path / "step_1")
    with pytest.raises(RefusedError, match="is a sweep; name one of its cells"):
        score_folder(tmp_path / "step_1", baseline=tmp_path)


def test_judge_takes_a_sweep_and_pays_once_for_an_answer_that_cells_share(tmp_path, server):
    write_sweep(tmp_path, [(at_step(1), scored(3, 5)), (at_step(2), scored(3, 9))])
    assert judge_sweep(tmp_path, server) == 0
    assert [read_json(tmp_path / f"step_{step}" / SUMMARY)["mean_score"] for step in (1, 2)] == [4, 6]
    shutil.rmtree(tmp_path / "step_1")
    judge(tmp_path / "step_2", server)
    assert sorted(server.candidates()) == ["3", "5", "9"]


def test_a_refused_key_stops_the_judge_at_the_first_cell(tmp_path, server):
    server.behave = lambda call: call.refuse(401)
    write_sweep(tmp_path, [(at_step(1), scored(3)), (at_step(2), scored(4))])
    with pytest.raises(RefusedError, match="refused CLIENT_API_KEY"):
        judge_sweep(tmp_path, server)
    assert server.candidates() == ["3"]
