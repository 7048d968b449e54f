import gzip
import json
from contextlib import closing
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from avlm.config.presets import PRESETS
from avlm.data import jsonl
from avlm.data.dataset import select_rows
from avlm.data.rows import RowRules, parse_row
from avlm.data.turns import Turn
from avlm.errors import RefusedError
from avlm.media.paths import MediaRef
from tests.support.inputs import hf_row, make_spec, open_dataset, write_rows

SHOWN = MediaRef("a.mp4")


def parse(fields, legacy=False, **rules):
    return parse_row(0, fields, RowRules(PRESETS["legacy" if legacy else "training"], **rules))


def text(value):
    return {"type": "text", "text": value}


def user(content):
    return {"role": "user", "content": content}


def legacy_row(question, **fields):
    return {"video": "a.mp4", "conversations": [{"from": "human", "value": question}], **fields}


CLIP = {"type": "video", "path": "a.mp4"}
DIALOGUE = {
    "conversation": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "video_sound", "video": "a.mp4"}, text("Who won?")]},
        {"role": "assistant", "content": "Ann"},
        {"role": "user", "content": [text(" How?"), text(""), text("(A) ace ")]},
        {"role": "assistant", "content": [text(" (A) ace\n")]},
    ]
}


def test_training_keeps_every_turn_and_legacy_the_last_question():
    row = parse(DIALOGUE)
    assert row.turns == (
        Turn("system", ("Be brief.",)),
        Turn("user", (SHOWN, "Who won?")),
        Turn("assistant", ("Ann",)),
        Turn("user", ("How?(A) ace",)),
    )
    assert (row.ground_truth, row.clip) == ("(A) ace", "a.mp4")
    assert parse(DIALOGUE, legacy=True).turns == (Turn("user", (SHOWN, "How?\n(A) ace")),)


def test_legacy_form_drops_its_placeholder_and_keeps_the_answer_as_it_is():
    turns = [{"from": "human", "value": "<video-sound>\nSum up. <video-sound>"}, {"from": "gpt", "value": " A lob. "}]
    fields = {"video": "clips/a.mp4", "video-sound": "a.mp4", "conversations": turns}
    row = parse(fields)
    assert (row.turns, row.ground_truth, row.clip) == (
        (Turn("user", (SHOWN, "Sum up.")),),
        " A lob. ",
        "a.mp4",
    )


def test_video_is_a_placeholder_only_at_either_end_of_a_legacy_question():
    fields = {"video": "a.mp4", "conversations": [{"from": "human", "value": "<video>\nIs <video> a tag?"}]}
    assert parse(fields).turns == (Turn("user", (SHOWN, "Is <video> a tag?")),)


def test_a_placeholder_on_its_own_line_a_null_key_and_a_part_without_a_type():
    legacy = {"video": "a.mp4", "conversations": [{"from": "human", "value": "Set 1.\n<video>\nWho?"}]}
    other = {
        "conversation": None,
        "messages": [{"role": "user", "content": [{"video": "a.mp4"}, text("Set 1.\nWho?")]}],
    }
    for fields in (legacy, other):
        assert parse(fields).turns == (Turn("user", (SHOWN, "Set 1.\nWho?")),)


FORMS = {
    "legacy": legacy_row,
    "string": lambda question: {"video": "a.mp4", "messages": [user(question)]},
    "parts": lambda question: hf_row("a.mp4", question),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(
    "marker", ["<video>", "<image>", "<Video-Sound>", "<image><image>", "<video></video>\n<|audio_bos|>"]
)
def test_a_marker_never_reaches_the_model_unless_it_is_within_a_sentence(form, marker):
    for question in ("M\nSet 1.\nWho?", " MSet 1.\nWho?", "Set 1.\nWho? M\n", "Set 1.\n M \r\nWho?"):
        row = parse(form(question.replace("M", marker)))
        assert row.turns == (Turn("user", (SHOWN, "Set 1.\nWho?")),)
    assert parse(form(f"Is {marker} a tag?")).turns[0].content() == f"Is {marker} a tag?"


def test_a_marker_chooses_the_turn_that_shows_the_clip():
    turns = [user("Hi"), {"role": "assistant", "content": "<video>Yes?"}, user("<image>\nWho?")]
    row = parse({"video": "a.mp4", "messages": turns})
    assert [message["content"] for message in row.messages("V")] == ["Hi", "Yes?", "VWho?"]


def test_parts_keep_their_order_except_in_legacy_preprocessing():
    fields = {"messages": [user([text(" Look: "), CLIP, text(" Who? ")])]}
    assert parse(fields).messages("V") == [user("Look: V Who?")]
    assert parse(fields, legacy=True).messages("V") == [user("VLook: \n Who?")]
    assert parse({"messages": [user([text("Who?"), CLIP])]}).messages("V") == [user("Who?V")]


def test_a_field_that_only_repeats_the_turns_or_the_clip_fails_nothing():
    turns = [{"role": "system", "content": "Be  brief."}, user([CLIP | {"text": None}, text("Who?\nA. Ana\nB. 15-0")])]
    extras = {"system": "Be brief.", "options": ["(A) Ana", "(B) 15-0"], "videos": ["/clips/a.mp4"], "image": None}
    row = parse({"messages": turns, "frames": 150, "fps": float("nan"), **extras})
    assert (row.problem, len(row.turns)) == (None, 2)


@pytest.mark.parametrize("options", [["Ana", "Bo Li", None], "['A. Ana', 'B. Bo Li']", {"a": "Ana", "b": "Bo Li"}, 2])
def test_options_that_the_question_lists_in_any_layout_fail_nothing(options):
    for listed in ("\n(A)\tAna\n(B)  Bo Li", " A. Ana B. Bo Li", "\nA、Ana\nB、Bo Li", "\n- Ana\n- Bo Li"):
        assert parse(legacy_row(f"Who?{listed}", choices=options, source="m.mp4")).problem is None


def test_a_row_that_fails_keeps_its_ground_truth():
    turns = [user([{"type": "image", "path": "a.png"}]), {"role": "assistant", "content": "(B) Bo"}]
    for key in ("messages", "conversations"):
        row = parse({key: turns})
        assert (bool(row.problem), row.ground_truth) == (True, "(B) Bo")


def test_a_run_of_format_1_still_asks_what_it_asked_and_fails_what_it_failed():
    def parse_as_begun(fields):
        return parse(fields, continues_format_1=True)

    for fields in (legacy_row("Who?", max_pixels=25), {"video_file": "a.mp4", "messages": [user("Who?")]}):
        assert (parse_as_begun(fields).turns[0].content(), parse_as_begun(fields).problem) == ("Who?", None)
        assert parse_as_begun(fields).passed_over == parse(fields).problem is not None
    assert parse_as_begun({**DIALOGUE, "video": "top.mp4"}).media == (MediaRef("top.mp4"),)
    for applied_today in ({"fps": 25}, {"system": "Be brief."}, {"image": "b.png"}, {"video_start": 1}):
        row = parse_as_begun(legacy_row("Who?", **applied_today))
        assert (row.turns, row.problem) == ((Turn("user", (SHOWN, "Who?")),), None)
        assert "format 1 left out" in row.passed_over
    assert parse_as_begun(legacy_row("Who?")).passed_over is None
    for key in ("videos", "image"):
        assert "run without resume" in parse_as_begun({key: ["a.png"], "messages": [user("Who?")]}).problem


@pytest.mark.parametrize("answer", [[], [{"role": "assistant", "content": float("nan")}]])
def test_a_last_turn_without_an_answer_has_no_ground_truth(answer):
    row = parse({"conversation": DIALOGUE["conversation"][:-1] + answer})
    assert (row.problem, row.ground_truth, len(row.turns)) == (None, "", 4)


def test_text_only_leaves_the_clip_and_its_marker_out():
    for fields in (
        legacy_row("<video>\nWho?"),
        hf_row("a.mp4", "Who?"),
        {"video_file": "a", "messages": [user("Who?")]},
    ):
        assert parse(fields, text_only=True).turns == (Turn("user", ("Who?",)),)


def test_a_top_level_path_says_where_the_content_parts_clip_is():
    row = parse({**DIALOGUE, "video": "clips/a.mp4"})
    assert (row.problem, row.clip) == (None, "clips/a.mp4")


def test_the_same_turns_in_two_forms_fail_nothing():
    row = parse(legacy_row("<video>\nWho?", messages=[user([CLIP, text("Who?")])], conversation=None))
    assert row.turns == (Turn("user", (SHOWN, "Who?")),)


@pytest.mark.parametrize(
    "fields, problem",
    [
        (hf_row("https://example.org/a.mp4", "x"), "a URL"),
        ({"video": "a.mp4", "conversations": [{"from": "human", "content": "x"}]}, "lacks `value`"),
        ({"video": "a.mp4", "messages": [{"role": "user", "text": "x"}]}, "lacks `content`"),
        ({"messages": [user([{"txt": "x"}])]}, "lacks `text`"),
        ({"id": 1}, "neither `conversation` nor `conversations`"),
        ({"conversation": "hello"}, "list of objects"),
        ({"conversation": [{"role": "assistant", "content": "x"}]}, "no user turn"),
        ({"conversation": [{"role": "robot", "content": "x"}]}, "role 'robot'"),
        ({"conversation": [{"role": "user", "content": [{"type": "video"}, text("x")]}]}, "gives no path"),
        ({"messages": [user([{"type": "file", "path": "a.pdf"}])]}, "type 'file'"),
        ({"conversations": [{"from": "human", "value": "<video-sound>x"}]}, "gives no path"),
        (hf_row("a.mp4", None), "the question is empty"),
        (hf_row("a.mp4", float("nan")), "the question is empty"),
        (legacy_row("<video>\n "), "the question is empty"),
        ({"video_file": "a", "messages": [user("x")]}, "has `video_file` but no clip"),
        ({"source": ["a.MP4"], "messages": [user("x")]}, "has `source` but no clip"),
        ({"messages": [user("x") | {"video": "a.mp4"}]}, "has `video` but no clip"),
        (legacy_row("x", history=[["Hi", "Hello"]]), "has `history`"),
        (legacy_row("Ana or Bo?", options=["(A) Ana", "(B) Bo"]), "has `options`"),
        (legacy_row("Who?\n(A) Ana\n(B) Bob", choices={"A": "Ana", "B": "Bo"}), "has `choices`"),
        (legacy_row("At 15-30, or 0:40?", options=[30, 40]), "has `options`"),
        (legacy_row("Who?\n(A) Bo\n(B) Ana", options_list=["Ana", "Bo"]), "has `options_list`"),
        (legacy_row("x", wav="b.wav"), "has `wav`"),
        (legacy_row("How many?", A=1, B=2), "has `A`"),
        (legacy_row("x", audio={"array": [0.1]}), "`audio` holds `array`"),
        (legacy_row("x", videos=["a.mp4", "b.mp4"]), "has `videos`"),
        (legacy_row("x", **{"video-sound": "b.mp4"}), "has `video`: a medium that would not be shown"),
        ({"video": "b.mxf", "messages": [user([CLIP | {"path": "a.mxf"}, text("x")])]}, "part's `path` is not"),
        ({"messages": [user([CLIP | {"video": "b.mp4"}, text("x")])]}, "part's `video` is not"),
        (legacy_row("x", messages=[user([CLIP | {"path": "b.mp4"}, text("x")])]), "part's `path` is not"),
        (legacy_row("x", messages=[user("y")]), "`conversations` and `messages` differ"),
        ({**DIALOGUE, "messages": DIALOGUE["conversation"][1:]}, "`conversation` and `messages` differ"),
        (legacy_row("Who?", choice=["(A) Ana", "(B) Bo"]), "has `choice`"),
        (legacy_row("Who?", answerChoices=["Ana", "Bo"]), "has `answerChoices`"),
        (legacy_row("x", frame_rate=1), "has `frame_rate`"),
        (legacy_row("x", maxPixels=100), "has `maxPixels`"),
        ({"video": "a.mp4", "messages": [user("x") | {"images": ["b.png"]}]}, "a turn has `images`"),
        ({"messages": [user([CLIP, text("x") | {"image": "b.png"}])]}, "text part has `image`"),
        ({"messages": [{"role": "system", "content": [CLIP]}, user("x")]}, "in the system's turn"),
        ({"messages": [user("x"), {"role": "system", "content": "y"}]}, "a system turn follows"),
        (legacy_row("x", video=7), "`video` should give a file's path"),
    ],
)
def test_a_row_that_cannot_be_asked_has_a_problem(fields, problem):
    assert problem in parse(fields).problem


KEYS = st.sampled_from(
    ["conversation", "conversations", "role", "content", "type", "text", "from", "value", "video", "path"]
)
VALUES = st.recursive(
    st.sampled_from([None, 1, True, "", "user", "human", "gpt", "video", "text", "<video-sound>x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(st.dictionaries(KEYS, VALUES, max_size=3), st.booleans())
def test_any_object_is_a_question_or_has_a_problem(fields, legacy):
    row = parse(fields, legacy)
    assert row.problem or row.turns[-1].role == "user"


def test_selection():
    assert select_rows(179, 5, 0) == [10, 66, 98, 107, 130]
    assert list(select_rows(179, 3, -1)) == [0, 1, 2]
    assert all(select_rows(4, limit, 0) == range(4) for limit in (None, 0, -1, 4, 5))


def load(path, **settings):
    with closing(open_dataset(make_spec(data_path=path, **settings))) as dataset:
        return [dataset.row(index) for index in range(len(dataset))], [
            (group.path, list(group.indices)) for group in dataset.groups
        ]


def test_rows_are_numbered_after_selection_and_grouped_by_clip(tmp_path):
    clips = ["a.mp4", "b.mp4", tmp_path / "videos/a.mp4", "./a.mp4", "c.mp4"]
    path = write_rows(tmp_path / "rows.jsonl", [hf_row(clip, "?", id=number) for number, clip in enumerate(clips)])
    assert load(path, video_root=tmp_path / "videos", max_inference_samples=4)[1] == [
        (f"{tmp_path}/videos/a.mp4", [0, 2, 3]),
        (f"{tmp_path}/videos/b.mp4", [1]),
    ]
    rows, _ = load(path, max_inference_samples=2, max_inference_samples_seed=0)
    assert [(row.index, row.fields["id"]) for row in rows] == [(0, 3), (1, 4)]


@pytest.mark.parametrize("layout", ["{}\n{}\n", "[{},{}]"])
def test_a_lone_surrogate_fails_only_its_row(tmp_path, layout):
    rows = [json.dumps(hf_row("a.mp4", question, id=question)) for question in ("\ud83d!", "\U0001f3be \\ud83d")]
    (tmp_path / "rows.jsonl").write_text(layout.format(*rows))
    (broken, whole), _ = load(tmp_path / "rows.jsonl")
    assert "lone surrogate" in broken.problem
    assert (broken.fields["id"], whole.problem, whole.turns[0].content()) == ("?!", None, "\U0001f3be \\ud83d")


def test_either_spelling_of_an_accent_and_a_tilde_find_the_clip(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (clip := tmp_path / "Mu\u0308ller.mp4").touch()
    path = write_rows(tmp_path / "rows.jsonl", [hf_row(name, "?") for name in ("M\xfcller.mp4", f"~/{clip.name}")])
    assert load(path)[1] == [(str(clip), [0, 1])]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(
    st.lists(st.dictionaries(st.text(max_size=3), JSON, max_size=3), min_size=1, max_size=6),
    st.sampled_from(["lines", None, 1]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    st.booleans(),
    st.sampled_from(["", "\n", "\r\n\r\n"]),
)
def test_any_rows_are_read_back_through_the_smallest_window(tmp_path_factory, rows, layout, encoding, escaped, ending):
    if layout == "lines":
        content = "\r\n".join(json.dumps(row, ensure_ascii=escaped) for row in rows)
    else:
        content = json.dumps(rows, indent=layout, ensure_ascii=escaped) + ending
    (path := tmp_path_factory.getbasetemp() / "any-rows").write_bytes(content.encode(encoding))
    longest = max(len(json.dumps([row], indent=1)) for row in rows)
    with mock.patch.object(jsonl, "MAX_ROW_CHARACTERS", longest):
        assert [entry.fields for entry in jsonl.read_json_rows(path)] == rows


def test_each_item_of_an_array_that_is_no_object_is_listed(tmp_path):
    (tmp_path / "rows").write_text('[{"a": 1}, null, "{",\n[{"a": 0}], 3, {"a": 2}]\n')
    lines = []
    rows = jsonl.read_json_rows(tmp_path / "rows", on_malformed=lambda line, _: lines.append(line))
    assert ([row.fields["a"] for row in rows], lines) == ([1, 2], [1, 1, 2, 2])


def test_an_array_may_hold_all_that_a_line_may(tmp_path):
    row = '{"a": NaN, "b": [-Infinity, 1e400, %s], "c": "}\\"NaN \\udc00 \\\\u"}' % ("9" * 40)
    (tmp_path / "array").write_text(f"\n[\n{row},\n\n{row}]")
    (tmp_path / "lines").write_text(f"\n\n{row}\n\n{row}")
    array, lines = ([(row.line, row.fields) for row in jsonl.read_json_rows(tmp_path / n)] for n in ("array", "lines"))
    assert repr(array) == repr(lines) and [line for line, _ in array] == [3, 5]


SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF, blank lines, no last newline": lambda text: ("\n" + text).replace("\n", "\r\n \r\n").rstrip().encode(),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "array on one line": lambda text: f"[{','.join(text.split(chr(10))[:-1])}]".encode("utf-8-sig"),
    "array from a web page": lambda text: ("[\n\xa0" + ",\n\xa0".join(text.split("\n")[:-1]) + "\f]").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "array": lambda text: json.dumps([json.loads(line) for line in text.split("\n")[:-1]], indent=1).encode(),
    "messages": lambda text: text.replace('"conversation"', '"messages"').replace('"user"', '"User"').encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(tmp_path, save):
    clean = write_rows(
        tmp_path / "clean.jsonl", [hf_row("a.mp4", "Qui a gagné\u2028le point ?"), hf_row("b.mp4", "誰?")]
    )
    (tmp_path / "saved").write_bytes(save(clean.read_text(encoding="utf-8")))
    (rows, groups), (clean_rows, clean_groups) = load(tmp_path / "saved"), load(clean)
    assert ([row.turns for row in rows], groups) == ([row.turns for row in clean_rows], clean_groups)
    assert len(rows) == 2


@pytest.mark.parametrize(
    "content, message",
    [
        (b'{}\n\n{"id": 1,\n', "rows.jsonl, line 3: not valid JSON"),
        (b'{}\n"text"\n', "line 2: a row should be a JSON object"),
        (b'{}\n{"id": "\xe9"}\n', "line 2: not UTF-8"),
        (b'{\n "id": 1\n}\n', "line 1: .* each row must be on one line"),
        (b'[{},\n{},\n{"id": oops}]', "line 3: not valid JSON"),
        (b'[{\n"a": 1,\n"b": oops}]', "line 3: not valid JSON"),
        pytest.param(b'[{},\n{"a": %s}]' % (b"9" * 5000), "line 2: a number is too long", id="digits"),
        (b"[{}\n{}]", "line 2: not valid JSON"),
        (b"[{},\n]", "line 2: .* a comma is left over"),
        (b"[{},\n[{}]]", "line 2: a row should be a JSON object"),
        (b"[{},\n7]", "line 2: a row should be a JSON object"),
        (b"[{},\n{}", "line 2: .* closing bracket"),
        (b"[{}]\n[{}]", "line 2: .* more follows"),
        (b'[{},\n{}] "', "line 2: not valid JSON"),
        (
            '[{"q": "谁赢得了这一分谁赢得了这一分" "a": "左边的球员左边的球员左边"}]'.encode(),
            "line 1: not valid JSON: [a-z ]+",
        ),
        (b'[{},\n{\n"a": 1,\n"p": "C:\\users"\n}]', "line 2: .* at the row's own line 3"),
        (b"\n", "holds no rows"),
        (gzip.compress(b"{}\n" * 99, mtime=0)[:-9], "damaged gzip"),  # Every worker must collect the same id.
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(RefusedError, match=message):
        load(tmp_path / "rows.jsonl")
