"""Scores and comparisons of flat rows, stretches and several media."""

import pytest

from avlm.errors import RefusedError
from avlm.evals.choices.results import RESULTS
from avlm.evals.choices.score import score_folder
from avlm.evals.comparison.gather import gather
from avlm.evals.comparison.measures import ACCURACY
from avlm.evals.record import read_record
from tests.evals.folders import QUESTION, failed_record, read_json, record, skilled, write_run, write_sweep


def points(right, numbers=range(40), trim=True, root="/clips", **fields):
    """One match, with two rows on each point that nothing tells from the other points' but their times."""
    rows = skilled(right, id=None, **{"video-sound": "match.mp4"}, **fields)
    for row in rows:
        start = row["index"] // 2 * 10
        row |= {"start_time": f"{start // 60}:{start % 60:02}", "end_time": start + 8}
        if trim:
            row["media"] = [{"path": f"{root}/match.mp4", "start": start, "end": start + 8}]
    return [rows[number] for number in numbers]


def scores(folder, baseline=None):
    score_folder(folder, baseline=baseline)
    return read_json(folder / RESULTS)


def test_a_matchs_stretches_have_the_interval_of_cut_clips(tmp_path):
    stretches, cut = scores(write_run(tmp_path / "a", points(30))), scores(write_run(tmp_path / "b", skilled(30)))
    assert (stretches["num_clips"], stretches["ci95"]) == (20, cut["ci95"])
    assert scores(write_run(tmp_path / "whole", points(30, trim=False)))["ci95"] is None


def test_a_rows_own_frame_rate_makes_no_other_clip(tmp_path):
    rows = [record(0), record(1, media=[{"path": "/clips/0.mp4", "fps": 4}])]
    assert scores(write_run(tmp_path, rows))["num_clips"] == 1


def test_samples_pair_by_stretch_wherever_the_match_lay(tmp_path):
    ours = write_run(tmp_path / "a", points(20, range(30)))
    paired = scores(ours, write_run(tmp_path / "b", points(20, range(10, 40), root="/moved")))["baseline"]
    assert (paired["num_paired"], paired["num_better"], paired["num_worse"]) == (20, 0, 0)


def test_rows_that_differ_in_their_second_camera_are_not_paired(tmp_path):
    def run(name, camera):
        return write_run(tmp_path / name, [record(0, media=[{"path": "/0.mp4"}, {"path": camera}])])

    assert scores(run("a", "/north.mp4"), run("b", "/moved/north.mp4"))["baseline"]["same_rows"]
    assert scores(tmp_path / "a", write_run(tmp_path / "text_only", [record(0)]))["baseline"]["same_rows"]
    with pytest.raises(RefusedError, match="different rows"):
        scores(tmp_path / "a", run("c", "/south.mp4"))


def after_a_diagram(right):
    """Rows that only the folder of their second medium tells apart."""
    rows = skilled(right, id=None, **{"video-sound": "court.png"})
    diagram = {"path": "/clips/court.png", "kind": "image"}
    return [row | {"media": [diagram, {"path": f"/clips/{row['index']}/point.mp4"}]} for row in rows]


def test_samples_pair_by_the_folder_of_a_second_medium(tmp_path):
    ours, theirs = write_run(tmp_path / "a", after_a_diagram(20)[:30]), after_a_diagram(20)[10:]
    paired = scores(ours, write_run(tmp_path / "b", theirs))["baseline"]
    assert (paired["num_paired"], paired["num_better"], paired["num_worse"]) == (20, 0, 0)


def test_a_difference_from_a_text_only_run_has_one_interval_in_either_order(tmp_path):
    shown = write_run(tmp_path / "shown", after_a_diagram(36))
    text = write_run(tmp_path / "text", [row | {"media": None} for row in after_a_diagram(10)])
    low, high = scores(shown, text)["baseline"]["ci95"]
    assert scores(text, shown)["baseline"]["ci95"] == pytest.approx([-high, -low])


def test_a_time_that_fails_its_row_only_when_it_is_trimmed_to_leaves_the_runs_paired(tmp_path):
    failed = failed_record(0, start_time=None, end_time=3, media=[{"path": "/0.mp4", "end": 3}])
    whole = write_run(tmp_path / "whole", [record(0, start_time="soon", end_time=3)])
    assert scores(write_run(tmp_path / "trimmed", [failed]), whole)["baseline"]["same_rows"]


def test_the_times_of_cut_clips_stay_labels(tmp_path):
    ours = write_run(tmp_path / "a", skilled(30, start_time=5, end_time="second set"))
    assert scores(ours, write_run(tmp_path / "b", skilled(20, start_time=6)))["baseline"]["same_rows"]


@pytest.mark.parametrize("info", [None, {"fingerprints": {"data": "same"}}])
@pytest.mark.parametrize("key", ["trim", "include_video"])
def test_runs_that_differ_in_what_is_shown_compare_in_pairs_over_the_stretches_in_either_order(tmp_path, key, info):
    blind = {"frame_indices": [], "conversations": [{"role": "user", "content": QUESTION}]}
    without = points(10, trim=False) if key == "trim" else points(10, **blind)
    on = write_run(tmp_path / "on", points(36), info=info, **{key: True})
    off = write_run(tmp_path / "off", without, info=info, **{key: False})
    gaps = []
    for folders in ([on, off], [off, on]):
        comparison = gather(folders)
        [ranking], [caveat] = comparison.rankings, comparison.caveats()
        assert caveat.startswith(f"{key} differs between the runs")
        gaps += [place.difference for place in ranking.places if place.standing == "worse"]
    paired = scores(off, on)["baseline"]
    assert gaps == [(paired["difference"], pytest.approx(paired["ci95"]), 40, None)] * 2


@pytest.mark.parametrize(
    ("shown", "kinds"),
    [
        (["<video>\n<so_embedding>\n", "<video>"], ["video", "video"]),
        (["<image>", "<so_embedding>"], ["image", "sound"]),
        (["<image 1><image>", "<image 2><image>\n"], ["image", "image"]),
        (["<|image_pad|>", "<|video_pad|>"], ["image", "video"]),
    ],
)
def test_a_question_reads_the_same_whatever_stood_for_its_media(shown, kinds):
    turns = [{"role": "user", "content": "North:{}South:{}Who?".format(*shown)}]
    row = record(0, conversations=turns, media=[{"path": "a", "kind": kind} for kind in kinds])
    assert read_record(row, 0).question == "North:\nSouth:\nWho?"


def test_failures_of_any_medium_are_grouped_by_cause(tmp_path):
    rows = [failed_record(0, "/b.wav: it is empty", media=[{"path": "/0.mp4"}, {"path": "/b.wav", "kind": "sound"}])]
    assert gather([write_run(tmp_path, rows)]).runs[0].answers[0].causes == ("Inference failed: it is empty",)


def test_by_reaches_a_column_however_its_header_is_typed_and_before_a_field(tmp_path):
    cells = [{"Court Type": " clay", "Error": "forced", "1st. serve": True}, {"Court Type": "", "Error": "none"}]
    rows = [record(number, "AB"[number % 2], columns=cells[number % 2]) for number in range(4)]
    sweep = write_sweep(tmp_path, [({"trim": "true"}, rows)])
    [run] = gather([sweep], by=(fields := ["court_type", "error", "1ST. serve"])).runs
    assert [{name: figure.value for name, figure in run.splits[ACCURACY, field].items()} for field in fields] == [
        {"clay": 1, "null": 0}, {"forced": 1, "none": 0}, {"true": 1, "null": 0},
    ]  # fmt: skip
    with pytest.raises(RefusedError, match="did you mean Court Type"):
        gather([sweep], by=["Court Typ"])


def test_video_mme_is_scored_by_its_task_type_too_and_other_files_get_no_such_key(tmp_path, capsys):
    rows = [
        record(number, "AB"[number], columns={"task_type": name}) for number, name in enumerate(["Counting", "OCR"])
    ]
    by_type = scores(write_run(tmp_path / "mme", rows))["per_task_type"]
    assert {name: tally["pct_correct"] for name, tally in by_type.items()} == {"Counting": 1, "OCR": 0}
    assert "\ntask_type\n  Counting " in capsys.readouterr().out
    assert "per_task_type" not in scores(write_run(tmp_path / "other", skilled(3)))
