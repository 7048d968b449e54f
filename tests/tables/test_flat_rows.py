"""What a flat record is asked as."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from avlm.config.spec import changed_settings
from avlm.console import collect_warnings
from avlm.data.options import read_options
from avlm.errors import RefusedError
from avlm.media.paths import MediaRef
from tests.support.inputs import hf_row, job_of, make_spec, write_rows
from tests.tables.files import asked, fingerprint, load, write_csv

WHO = "Who?\n(A) Ana\n(B) Bo"


@pytest.fixture
def flat(tmp_path):
    """The row that these columns make, beside a video and a question."""

    def make(columns, /, **settings):
        record = {"video": "a.mp4", "question": "Who?", **columns}
        return load(write_rows(tmp_path / "rows.jsonl", [record]), video_root="/clips", **settings)[0]

    return make


def test_a_flat_row_is_asked_as_the_playbooks_row_is(tmp_path):
    columns = {"Video": "a.mp4", "Question": "Who?", "Options": ["Ana", "Bo"], "Answer": "B", "Class": "serve"}
    columns |= {"context": "Final", "start": "14:00", "Set": 1, "Score": "15-0", "notes": None}
    with collect_warnings() as warnings:
        ours, theirs = load(write_rows(tmp_path / "rows.jsonl", [columns, hf_row("a.mp4", WHO, "(B) Bo")]))
    assert (ours.turns, ours.ground_truth, ours.clip, ours.problem) == (theirs.turns, "(B) Bo", "a.mp4", None)
    assert (ours.columns, theirs.columns, warnings) == (columns, None, [])
    assert (ours.fields["class"], ours.fields["evaluation_type"]) == ("serve", "mcq")
    assert read_options(ours.turns[0].content()) == {"A": "Ana", "B": "Bo"}


@pytest.mark.parametrize(
    "columns",
    [
        *({"options": cell} for cell in (["A. Ana", "B. Bo"], ["(a) Ana", "(b) Bo", None], {"B": "Bo", "A": "Ana"})),
        *({"choices": cell} for cell in ('["Ana", "Bo"]', "['Ana', 'Bo']", "['Ana' 'Bo']", "[Ana, Bo]", "Ana | Bo")),
        *({"candidates": cell} for cell in ("Ana; Bo", "Ana,Bo", "A) Ana\n\nB) Bo", "(A) Ana (B) Bo", "A. Ana, B. Bo")),
        {"Option 2": "Bo", "Option 1": "Ana", "Option 3": float("nan")},
        {"choice_a": "Ana", "choice_b": "Bo", "X": 3, "Y": 4},
        {"question": WHO},
        {"question": WHO, "options": ["Ana", "Bo"]},
    ],
    ids=str,
)
def test_options_in_any_layout(flat, columns):
    assert asked([flat(columns | {"answer": "Bo"})]) == [(WHO, "(B) Bo", "mcq", None, None)]


@pytest.mark.parametrize(
    ("options", "answer", "form", "truth"),
    [
        *((["Ana", "Bo"], answer, "auto", "(B) Bo") for answer in ("b", "(B)", "B.", "Option B", " bo. ", "B) Bo")),
        (["Ana", "Bo"], "Cy", "auto", "Cy"),
        (["A. Murray", "Bo"], "A. Murray", "auto", "(A) A. Murray"),
        ([15, 30.0, 40], 30, "auto", "(B) 30"),
        (["1", "2", "3"], 3.0, "auto", "(C) 3"),
        ([2, 3, 4], 2, "text", "(A) 2"),
        ([2, 3, 4], 2, "index_from_1", "(B) 3"),
        ([2, 3, 4], "2", "index_from_0", "(C) 4"),
        (["Ana", "Bo"], 0, "index_from_0", "(A) Ana"),
        (["B", "A"], "A", "letter", "(A) B"),
        (["B", "A"], "A", "text", "(B) A"),
        (None, 2, "auto", "2"),
    ],
)
def test_the_option_that_an_answer_names(flat, options, answer, form, truth):
    row = flat({"options": options, "answer": answer}, answer_format=form)
    assert (row.ground_truth, row.problem) == (truth, None)


@pytest.mark.parametrize(
    ("options", "answer"), [([2, 3, 4], 2), (["Ana", "Bo"], 1), (["Ana", "Bo"], 0), (["B", "A"], "A")]
)
def test_an_answer_that_could_be_either_is_refused(flat, options, answer):
    with pytest.raises(RefusedError, match=f"line 1: the answer {answer} doesn't say .* Set answer_format: "):
        flat({"options": options, "answer": answer})


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ({"question": None}, "the question is empty"),
        ({"video": ""}, "`video` is empty"),
        ({"A": "Ana", "B": "", "C": "Cy"}, "option 2 is empty"),
        ({"options": "Ana"}, "only one option"),
        ({"options": list(range(27))}, "27 options"),
        ({"question": WHO, "options": ["Bo", "Ana"]}, "other options"),
        ({"start_time": "soon"}, "`start_time`: 'soon' is not a time"),
        ({"start_time": 5, "end_time": 4}, "not after its start"),
        ({"fps": "fast"}, "`fps` should be a number"),
        ({"Max pixels": 100}, "`Max pixels`"),
        ({"Audio": "yes"}, 'set columns: "audio="'),
        ({"image": {"bytes": 9}}, "holds data and not a path"),
    ],
)
def test_a_row_that_fails_names_the_cause_and_keeps_its_answer(flat, columns, problem):
    row = flat(columns | {"answer": "Ana"})
    assert problem in row.problem
    assert row.ground_truth == "Ana"


@pytest.mark.parametrize("labels", [("", ""), ("A. ", "B. ")])
def test_options_may_order_the_steps_that_a_question_lists(flat, labels):
    question, orders = "In which order?\n(a) Lob.\n(b) Smash.", {"A": "(a)(b).", "B": "(b)(a)."}
    options = [label + order for label, order in zip(labels, orders.values(), strict=True)]
    row = flat({"question": question, "options": options, "answer": "B"})
    assert asked([row])[0][:2] == (f"{question}\n(A) (a)(b).\n(B) (b)(a).", "(B) (b)(a).")
    assert read_options(row.turns[0].content()) == orders


@pytest.mark.parametrize(
    ("start", "end"), [("12:59:05 AM", "01:00:02.5 AM"), ("3 545", "3\xa0602,5"), ("3.545E+03", "3,602.50")]
)
def test_times_as_a_spreadsheet_shows_them(flat, start, end):
    assert asked([flat({"start_time": start, "end_time": end})])[0][3:] == (3545, 3602.5)


def test_media_settings_and_system_text_are_used(flat):
    row = flat({"Video 2": "side\\b.mp4", "Image": "c.png", "audio": "d.wav", "FPS": "0,5", "System": "Be an umpire."})
    videos = [MediaRef(f"/clips/{name}", fps=0.5) for name in ("a.mp4", "side/b.mp4")]
    assert row.media == (*videos, MediaRef("/clips/c.png", "image"), MediaRef("/clips/d.wav", "sound"))
    assert row.messages()[0] == {"role": "system", "content": "Be an umpire."}
    assert flat({"video": '["1.jpg", "2.jpg"]'}).media[0].frames == ("/clips/1.jpg", "/clips/2.jpg")
    assert flat({"fps": 25, "Audio": "yes"}, columns="fps=,audio=").media == (MediaRef("/clips/a.mp4"),)
    assert asked([flat({"start_time": 1, "end_time": "late"}, trim=False)])[0][3:] == (None, None)


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        ({"Camera 2": "b.mp4"}, "`Camera 2` is kept, but not given to the model"),
        ({"Hint": "Look left."}, "`Hint` is kept"),
        ({"Start": 3, "End": 9}, "don't trim the clip"),
        ({"start_time": 3, "end_time": None}, "only one of its two times"),
        ({"Antwort A": "Ana", "Antwort B": "Bo", "answer": "B"}, "no options were found"),
        ({"start_time": "1:30:00", "end_time": "01:45:00 AM"}, "every time is a whole minute"),
    ],
)
def test_a_column_that_may_have_been_meant_otherwise_gets_a_warning(flat, columns, warning):
    with collect_warnings() as warnings:
        assert flat(columns).problem is None
    assert warning in warnings[0].message


def test_a_stretch_from_zero_gets_no_warning(flat):
    with collect_warnings() as warnings:
        assert flat({"start_time": "0:00:00", "end_time": 4}).media[0].end == 4
    assert not warnings


def test_start_and_end_beside_a_whole_match_need_a_decision(tmp_path, flat):
    path = write_csv(
        tmp_path, [["video", "question", "Start", "End"], ["m.mp4", "Who?", 1, 5], ["m.mp4", "Who?", "1:00", 65]]
    )
    with pytest.raises(RefusedError, match=r'line 3: .* set columns: "start_time=Start,end_time=End".* trim: false'):
        load(path)
    assert [row[3:] for row in asked(load(path, columns="start_time=Start,end_time=End"))] == [(1, 5), (60, 65)]
    assert [row[3:] for row in asked(load(path, trim=False))] == [(None, None)] * 2
    with pytest.raises(RefusedError, match="`duration` don't trim"):
        flat({"start_time": 3, "duration": 5})


def test_columns_is_one_setting_as_yaml_flag_and_sweep(tmp_path):
    path = write_csv(
        tmp_path, [["Datei", "Frage, kurz", "question", "x", "y", "Lösung"], ["a.mp4", "Who?", "?", "Ana", "Bo", "B"]]
    )
    flag = "Answer=LÖSUNG, video=Datei,question=Frage, kurz,options=x|y"
    assert asked(load(path, columns=flag)) == [(WHO, "(B) Bo", "mcq", None, None)]
    mapping = {"video": "Datei", "question": "Frage, kurz", "options": ["x", "y"], "answer": "LÖSUNG"}
    (config := tmp_path / "sweep.yaml").write_text(f"vary:\n  columns: [{json.dumps(mapping)}, video=Datei]")
    first, second = job_of(config, data_path=path, model_path=tmp_path).runs
    assert first.data.columns == make_spec(columns=flag).data.columns == make_spec(columns=mapping).data.columns
    assert [change.split()[0] for change in changed_settings(first.by_key(), second.by_key())] == ["columns"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("Clip=video", "Clip is none of our names, which come first"),
        ("video", "as in video=Clip"),
        ("question=a|b", "takes one column"),
        ("answer=Truth", "has no column `Truth`"),
    ],
)
def test_a_wrong_mapping_is_refused(flat, columns, message):
    with pytest.raises(RefusedError, match=message):
        flat({}, columns=columns)


def test_a_setting_for_flat_rows_says_when_there_are_none(tmp_path):
    with collect_warnings() as warnings:
        load(write_rows(tmp_path / "rows.jsonl", [hf_row("a.mp4", "Who?")]), answer_format="text")
    assert "answer_format text (from test) has no effect" in str(warnings)


KEYS = st.sampled_from(["video", "image", "options", "A", "B", "answer", "start_time", "start", "fps", "system", "id"])
CELLS = st.sampled_from([None, 0, 1.5, 1e999, True, "", "a.mp4", "[1", "[[]]", "['\\N']", "A. x", "B", "1e9", "#N/A"])


@settings(max_examples=60, deadline=None)
@given(st.dictionaries(KEYS, CELLS | st.lists(CELLS, max_size=3) | st.dictionaries(KEYS, CELLS, max_size=2)))
def test_any_record_is_a_question_or_has_a_cause(tmp_path_factory, columns):
    try:
        [row] = load(write_rows(tmp_path_factory.mktemp("any") / "rows.jsonl", [columns | {"question": "Who?"}]))
    except RefusedError as error:
        assert "line 1: " in str(error)
    else:
        assert row.problem or row.turns[-1].content().startswith("Who?")


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "clips/set 2").mkdir(parents=True)
    for name in ("b.MOV", "a.mp4", "._a.mp4", "a.jpg", "set 2/c.mp4"):
        (tmp_path / "clips" / name).touch()
    return tmp_path / "clips"


def test_each_question_is_asked_of_each_clip(clips):
    (path := clips / "questions.txt").write_text('Questions:\nWho?\n(A) Ana\n(B) Bo\nANSWER: B\n\n"Out", or in?\n')
    questions = [(WHO, "mcq"), ('"Out", or in?', "open_ended")]
    found = [
        (row.clip, (row.turns[0].content(), row.fields["evaluation_type"])) for row in load(path, video_root=clips)
    ]
    assert found == [(clip, question) for clip in ("a.mp4", "b.MOV", "set 2/c.mp4") for question in questions]
    assert (len(load(path)), len(load(path, text_only=True))) == (4, 2)
    assert load(path)[0].ground_truth == "(B) Bo"
    before = fingerprint(path)
    (clips / "new.mp4").touch()
    assert fingerprint(path) != before


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([["question", "Datei"], ["Who?", "a.mp4"]], 'columns: "video=Datei"'),
        ([["question", "Match"], ["Who?", "b"]], 'columns: "video=Match"'),
        ([["question", "Clip no."], ["Who?", 7]], 'columns: "video=Clip no."'),
        ([["question", "Point"], ["Who?", 1], ["Who?", 2]], "comes twice"),
        ([["question", "start_time", "end_time"], ["Who?", 1, 2]], "the rows have times"),
    ],
)
def test_rows_about_their_own_clips_are_not_asked_of_all(clips, lines, message):
    with pytest.raises(RefusedError, match=message):
        load(write_csv(clips, lines))


def test_asking_of_each_clip_is_said_and_with_answers_is_a_warning(clips, capsys):
    with collect_warnings() as warnings:
        load(write_csv(clips, [["question"], ["Who?"]]))
        assert ("1 question of 2 clips" in capsys.readouterr().err, warnings) == (True, [])
        load(write_csv(clips, [["Point", "question", "answer"], [1, "Who?", "Bo"]]))
    assert ("Each answer counts for all" in warnings[0].message, warnings[0].affects_scores) == (True, True)


def test_a_sheet_of_points_needs_no_column_for_the_only_match(tmp_path):
    (tmp_path / "final.mp4").touch()
    rows = load(write_csv(tmp_path, [["question", "start_time", "end_time"], ["Who?", 1, 2], ["Who?", 3, 4]]))
    assert [row.media for row in rows] == [(MediaRef(f"{tmp_path}/final.mp4", start=at, end=at + 1),) for at in (1, 3)]


def test_a_linked_folder_of_clips_counts_once_even_in_a_circle(clips, tmp_path_factory):
    (elsewhere := tmp_path_factory.mktemp("elsewhere")).joinpath("d.mp4").touch()
    (clips / "set 3").symlink_to(elsewhere)
    (elsewhere / "back").symlink_to(clips)
    (path := clips / "questions.txt").write_text("Who?\n")
    assert [row.clip for row in load(path, video_root=clips)] == ["a.mp4", "b.MOV", "set 2/c.mp4", "set 3/d.mp4"]


def test_another_tools_name_for_a_frame_setting_applies_in_a_table_too(tmp_path):
    [row] = load(write_csv(tmp_path, [["video", "question", "max_num_frames"], ["a.mp4", "Who?", "8"]]))
    assert row.media[0].max_frames == 8


def test_totals_and_units_are_left_out_with_a_warning_and_pasted_spaces_are_plain(tmp_path, capsys):
    lines = [["video", "end_time", "question"], ["", "s"], ["a.mp4", 4, "Who\xa0wins?"], ["b.mp4", 5], ["Total", 9]]
    good, unasked = asked(load(write_csv(tmp_path, lines)))
    assert (good[0], "the question is empty" in unasked) == ("Who wins?", True)
    assert "are left out: line 2, 5" in capsys.readouterr().err
