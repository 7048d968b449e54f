"""avlm report: what it draws from the folders, and the page in a real browser."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from avlm.errors import RefusedError
from avlm.evals.compare import compare_folders
from avlm.evals.comparison.gather import gather
from avlm.evals.judge.saved import read_saved
from avlm.evals.predictions import Predictions
from avlm.evals.report import facts
from avlm.evals.report.page import write_report
from avlm.evals.report.rows import AnswerTable
from avlm.evals.report.strips import make_strips
from tests.evals.folders import (
    QUESTION,
    at_step,
    failed_record,
    old_record,
    open_record,
    record,
    skilled,
    start,
    write_run,
    write_sweep,
)
from tests.evals.test_judge import judge
from tests.launch.site import finish
from tests.support.inputs import frame_number, write_clip

# The elements whose text is cut off or sticks out of its card, unless they scroll on purpose.
CUT_OFF = """() => [...document.querySelectorAll(".card :is(td, th, p, h2, caption, dd, select)")].filter((node) => {
    const [own, card] = [node, node.closest(".card")].map((element) => element.getBoundingClientRect());
    const sticksOut = own.right > card.right || node.scrollWidth > node.clientWidth + 1;
    return own.width && sticksOut && !node.closest(".scrolls");
}).map((node) => node.outerHTML)"""
MARKUP = """</script><img src=x onerror="document.title='run'"> {{ 1 + 1 }} &amp; <!--"""
# In a decode worker, opening 1.mp4 kills the process, and opening 2.mp4 never returns.
BAD_DISK = """
import os, sys, time

def fail(event, arguments):
    if event == "open" and str(arguments[0]).endswith("1.mp4"):
        os._exit(9)
    if event == "open" and str(arguments[0]).endswith("2.mp4"):
        time.sleep(600)

sys.addaudithook(fail)
"""


def shown_number(source):
    return frame_number(np.array(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))))


def strips_of(*folders, video_root=None, max_clips=10):
    comparison = gather(folders)
    return make_strips(comparison, AnswerTable(comparison).interest(), video_root, max_clips)


def failures_of(folder):
    return [(cause, counts.total()) for cause, counts in facts.failures(gather([folder]).runs).lines.items()]


def test_two_runs_in_a_browser(tmp_path, server, page):
    write_clip(tmp_path / "0.mp4", frames=40, sound=False)
    seen = {"frame_indices": [3, 17, 38]}
    odd = record(44, MARKUP, f"(A) {MARKUP}", MARKUP, id=MARKUP, **{"class": MARKUP})
    ours = [
        *(record(number, **seen) for number in range(44)),
        odd,
        open_record(45, f"{MARKUP} 9"),
        failed_record(46, MARKUP),
    ]
    theirs = [*(record(number, "BA"[number % 2]) for number in range(44)), odd, open_record(45, "2")]
    first = write_run(tmp_path / "a/<b>step", ours, video_root=str(tmp_path), video_fps=2, model_path=MARKUP)
    second = write_run(
        tmp_path / "b/<b>step", theirs, rows=99, video_root=str(tmp_path), video_fps=2, model_path="base"
    )
    judge(first, server)
    assert finish(start("report", first, second)).stdout == f"{first}/report.html\n"
    page.goto((first / "report.html").as_uri())

    expect(page.locator("#count")).to_have_text("1 to 20 of 47")
    expect(page.locator("#findings")).to_contain_text("a/<b>step is better than b/<b>step")
    expect(page.locator("#summary tbody tr").first).to_contain_text("95.7%")
    expect(page.locator("#summary tbody tr").first).to_contain_text("9.00")
    expect(page.locator("#caveats li")).to_contain_text(["partial: 46 of 99 rows", "different rows: 1 only in a/"])
    expect(page.locator("#settings .entry")).to_have_text([f"model_path {MARKUP} in a/<b>step base in b/<b>step"])
    expect(page.locator("#phases tbody tr")).to_have_text(["a/<b>step5.020.0", "b/<b>step partial5.020.0"])
    expect(page.locator("#failures")).to_contain_text(f"Inference failed: {MARKUP}")
    row = page.locator("article").first
    sources = row.locator("img").evaluate_all("pictures => pictures.map(picture => picture.src)")
    assert [shown_number(source) for source in sources] == [3, 17, 38, 0, 9]
    expect(row.locator("figcaption").first).to_have_text("The 3 frames that a/<b>step saw")
    expect(row.locator(".badge")).to_have_text(["right: A", "wrong: B"])

    page.get_by_label("Runs disagree").check()
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#count")).to_have_text("21 to 22 of 22")
    page.get_by_label("Runs disagree").uncheck()
    page.select_option("[name=outcome]", "not right")
    page.select_option("[name=run]", label="a/<b>step")
    expect(page.locator("article .label")).to_have_text([f"{MARKUP} · {MARKUP}", "winner · q46"])
    page.select_option("[name=group]", label=MARKUP)
    expect(page.locator("article .question")).to_have_text(MARKUP)
    expect(page.locator("article .pictures")).to_contain_text("22.mp4: No such file")
    page.get_by_label("Search").fill("nowhere")
    expect(page.locator("#count")).to_have_text("No row matches")
    assert page.locator("img, h1 b, .name b").count() == 0


@pytest.fixture(scope="module")
def ten_steps(tmp_path_factory):
    """The page of a base that only says C, and ten steps on two sets. Step n is right on 5n rows from the nth on."""
    folder = tmp_path_factory.mktemp("ten_steps")
    write_clip(folder / "0.mp4", frames=10, sound=False)

    def records(step, name):
        right = range(step, 6 * step) if name == "seen" else range(60 - 5 * abs(step - 4))
        rows = skilled(right, rows=60, question=f"{name}? {QUESTION}")
        if step == 3:
            rows[-1] |= {"inference_status": "failed", "error": f"the disk went away: {'x' * 60}"}
        return rows if step else [row | {"prediction": "C"} for row in rows]

    cells = [
        (at_step(100 * step, data_path=f"/{name}.jsonl"), records(step, name), {"video_root": str(folder)})
        for step in range(11)
        for name in ("seen", "unseen")
    ]
    return compare_folders([write_sweep(folder / "lora", cells)], max_clips=1).as_uri()


def tab_to(page, target):
    for _ in range(200):
        page.keyboard.press("Tab")
        if target.evaluate("node => node === document.activeElement"):
            return
    pytest.fail(f"Tab never reached {target}")


def expect_rows(page, *numbers):
    expect(page.locator("article .label")).to_have_text([f"winner · q{number}" for number in numbers])


def test_a_point_of_the_curve_leads_by_keyboard_to_the_rows_that_its_step_mended_or_broke(ten_steps, page):
    page.goto(ten_steps)
    expect(page.locator("#findings b")).to_have_text(
        ["Best accuracy on seen: step_1000", "Best accuracy on unseen: step_400"]
    )
    points = page.locator(".curve").last.locator("a")
    across, down = zip(*points.evaluate_all("all => all.map(a => [a.getBBox().x, a.getBBox().y])"), strict=True)
    assert (len(across), list(across), down.index(min(down))) == (10, sorted(set(across)), 3)

    tab_to(page, page.locator(".curve a").nth(1))
    page.keyboard.press("Enter")
    expect_rows(page, 1, *range(6, 12))
    expect(page.locator("#count")).to_be_in_viewport()
    page.go_back()
    page.get_by_label("1 rows that step_200 broke").click()
    expect_rows(page, 1)
    expect(page.locator("article .badge").nth(0)).to_have_text("wrong: B")
    expect(page.locator("article .badge").nth(1)).to_have_text("right: A")
    page.select_option("[name=outcome]", "mended")
    page.select_option("[name=since]", "none,seen")
    expect_rows(page, *range(2, 12))


def test_frames_open_and_close_by_keyboard_and_the_row_stays_in_view(ten_steps, page):
    page.set_viewport_size({"width": 390, "height": 300})
    page.goto(f"{ten_steps}#rows?set=seen")
    frames = page.locator(".frames").nth(1)
    tab_to(page, frames)
    small = frames.bounding_box()["height"]
    page.keyboard.press("Enter")
    assert frames.bounding_box()["height"] > 2 * small
    page.evaluate("scrollBy(0, 1000)")
    page.keyboard.press("Escape")
    assert frames.bounding_box()["height"] == pytest.approx(small, abs=1)
    expect(frames).to_be_in_viewport(ratio=0.9)
    expect(frames).to_be_focused()


def test_filters_and_the_page_come_back_after_a_reload(ten_steps, page):
    page.goto(ten_steps)
    page.select_option("[name=run]", "step_500,seen")
    page.select_option("[name=outcome]", "not right")
    page.get_by_label("Search").fill("winner · q")
    page.get_by_label("Runs disagree").check()
    page.get_by_role("button", name="Next").click()
    page.reload()
    expect(page.locator("#count")).to_have_text("21 to 35 of 35")
    expect_rows(page, *range(45, 60))
    expect(page.get_by_label("Search")).to_have_value("winner · q")
    expect(page.get_by_label("Runs disagree")).to_be_checked()
    page.goto(f"{ten_steps}#rows?run=gone")
    expect(page.locator("#unknown")).to_have_text("This report has no gone, so that filter is off.")


def test_the_letters_show_a_model_that_only_says_c_and_they_and_failures_lead_to_their_rows(ten_steps, page):
    page.goto(ten_steps)
    shown = page.locator(".letters").first.locator("table:visible")
    early = [f"step_{step} favours B" for step in range(100, 900, 100)]  # step_900 has no habit, and is folded away
    expect(shown.locator("caption")).to_have_text(["none favours C", *early, "step_1000"])
    expect(shown.last.locator("td")).to_have_text(["50", "10", "", ""])
    shown.last.get_by_role("link", name="10").click()
    expect_rows(page, *range(10))
    page.get_by_role("link", name="Inference failed: the disk went away").click()
    expect_rows(page, 59, 59)
    page.get_by_role("link", name="Clear").click()
    page.get_by_label("Search").fill("winner · q17")
    expect_rows(page, 17, 17)


def test_nothing_is_cut_off_on_a_phone(ten_steps, page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(ten_steps)
    expect(page.locator("article")).to_have_count(20)
    page.locator("details").evaluate_all("all => all.forEach((node) => (node.open = true))")
    assert page.evaluate(CUT_OFF) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("#failures a").first.bounding_box()["width"] > 300


@pytest.mark.parametrize(("runs", "chart"), [(5, ".bars"), (20, ".heat")])
def test_many_runs_are_each_named_with_the_best_marked_and_one_scale(tmp_path, page, runs, chart):
    names = [f"lr_2e-5_rank_64_with_all_the_tennis_data_{number}" for number in range(runs)]
    folders = [write_run(tmp_path / name, skilled(40 if name == names[3] else 9)) for name in names]
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(write_report(folders, max_clips=0).as_uri())
    expect(page.locator("article")).to_have_count(20)
    for table in (page.locator(".ranking"), page.locator(f".chart {chart}").first):
        expect(table.locator(".name")).to_have_text(names)
        expect(table.locator(".name.best")).to_have_text(names[3])
    expect(page.locator(".ranking .ticks")).to_have_count(1)
    expect(page.locator(".chart", has_text="minus each other run")).to_have_count(1)
    assert page.evaluate(CUT_OFF) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_clips_that_never_reached_the_model_are_counted(tmp_path):
    write_clip(tmp_path / "0.mp4", frames=10, sound=False)
    rows = [record(0), failed_record(2, "1.mp4: No such file"), failed_record(4, "2.mp4: No such file")]
    note = strips_of(write_run(tmp_path, rows, video_root=str(tmp_path))).note
    assert "shown for 1 of 3 clips" in note
    assert "2 clips never reached a model (Inference failed: No such file)" in note


def test_an_earlier_tools_folder_says_that_its_frames_are_a_guess(tmp_path, page):
    write_clip(tmp_path / "0.mp4", frames=23, sound=False)
    page.goto(write_report([write_run(tmp_path / "old", [old_record(0)])], video_root=tmp_path).as_uri())
    expect(page.locator("figcaption")).to_contain_text("12 evenly spaced frames. The run didn't record")
    expect(page.locator(".frame")).to_have_text([str(index) for index in range(0, 23, 2)])
    expect(page.locator("#settings")).to_contain_text("Not recorded")


def test_frames_are_bounded_and_go_to_the_clips_with_mistakes(tmp_path):
    write_clip(tmp_path / "1.mp4", frames=70, sound=False)
    rows = [record(0), record(2, "B", frame_indices=list(range(1, 70, 3))), record(3, frame_indices=[0, 70])]
    made = strips_of(write_run(tmp_path, rows, video_root="/moved"), video_root=tmp_path, max_clips=1)
    assert made.of_rows == {1: [(0, [0])], 2: [(1, [0])]}
    assert [shown_number(source) for _, source in made.strips[0]["frames"]] == list(range(1, 70, 6))
    assert "the model saw frame 70, but the clip now has only 70" in made.strips[1]["error"]
    assert "of 2 clips, at most 12 of each. --max-clips" in made.note


@pytest.mark.parametrize(("row", "timeout", "error"), [(2, 60, "crashed"), (4, 1, "took longer")])
def test_a_clip_that_crashes_or_hangs_its_decoder_costs_only_its_frames(tmp_path, monkeypatch, row, timeout, error):
    (tmp_path / "sitecustomize.py").write_text(BAD_DISK)
    (tmp_path / f"{row // 2}.mp4").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    made = strips_of(write_run(tmp_path, [record(row)], video_root=str(tmp_path), decode_timeout_seconds=timeout))
    assert error in made.strips[0]["error"]


def test_verdicts_on_other_answers_are_left_out_and_said_to_be(tmp_path):
    (write_run(tmp_path, [open_record(0, "same"), open_record(1, "new")]) / "llm_judge").mkdir()
    results = [{"index": 1, "score": 9, "pred": "old"}, {"index": 0, "score": 4, "pred": "same"}]
    old_file = {"statistics": {"total_entries": 2, "mean_score": 6.5}, "results": results}
    (tmp_path / "llm_judge/llm_judge_predictions.json").write_text(json.dumps(old_file))
    saved = read_saved(Predictions.read(tmp_path))
    assert [(row.answer, verdict.score) for row, verdict in saved.judged] == [("same", 4)]
    assert "1 verdicts are left out" in saved.caveats[0]


def test_verdicts_stay_with_their_rows_where_indices_repeat_and_gaps_are_announced(tmp_path, server):
    server.behave = lambda call: call.refuse(400) if call.candidate == "5" else call.grade()
    judge(write_run(tmp_path, [open_record(number, text, index=0) for number, text in enumerate("295")]), server)
    saved = read_saved(Predictions.read(tmp_path))
    assert [getattr(result, "score", None) for _, result in saved.judged] == [2, 9, None]
    assert saved.caveats == ["the judge failed on 1 of 3 rows, which its scores leave out"]


def test_every_row_without_a_ground_truth_is_among_the_failures(tmp_path):
    rows = [open_record(number, "A lob.", truth) for number, truth in enumerate(["A lob.", "", "N/A", "null"])]
    write_run(tmp_path, rows)
    (tmp_path / "llm_judge").mkdir()
    verdicts = {"statistics": {"total_entries": 4, "mean_score": 9}, "results": [{"index": 0, "score": 9}]}
    (tmp_path / "llm_judge/llm_judge_predictions.json").write_text(json.dumps(verdicts))
    assert failures_of(tmp_path) == [("Not judged: the row has no ground_truth", 3)]


def test_failures_are_grouped_by_cause_and_not_by_clip(tmp_path):
    rows = [failed_record(2 * number, f"/clips/{number}.mp4: frame {number}0 is damaged") for number in (1, 2)]
    write_run(tmp_path, [*rows, record(9, "", finish_reason="length")])
    assert failures_of(tmp_path) == [("Inference failed: frame 10 is damaged", 2), ("Cut off before an answer", 1)]
    with pytest.raises(RefusedError, match="named twice"):
        write_report([tmp_path, tmp_path / "."])
