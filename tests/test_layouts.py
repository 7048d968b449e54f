"""Rows in other tools' layouts, with media of every kind, stretches and settings of their own."""

import random

import pytest

from avlm.config.presets import PRESETS
from avlm.data.row_media import plain_clip, read_media
from avlm.data.rows import RowRules, media_of, parse_row
from avlm.data.times import seconds
from avlm.errors import RowError
from avlm.media.paths import MediaRef

A, B = MediaRef("a.mp4"), MediaRef("b.mp4")
X, Y = MediaRef("x.png", "image"), MediaRef("y.png", "image")
S = MediaRef("s.wav", "sound")
STILLS = ["1.jpg", "2.JPG"]
FRAMES = MediaRef("1.jpg", frames=tuple(STILLS))


def asking(*content, **fields):
    """A row of one user turn, from one text or from parts and texts."""
    parts = [{"type": "text", "text": item} if isinstance(item, str) else item for item in content]
    is_one_text = len(content) == 1 and isinstance(content[0], str)
    return {"messages": [{"role": "user", "content": content[0] if is_one_text else parts}], **fields}


def part(kind, value=None, **more):
    return {"type": kind, kind: value, **more}


def video(**settings):
    return part("video", "a.mp4", **settings)


def parse(fields, **rules):
    return parse_row(0, fields, RowRules(**rules))


def shown(fields, **rules):
    """The parts of the prompt's last turn."""
    row = parse(fields, **rules)
    assert row.problem is None
    assert (media_of(fields, RowRules(**rules)), row.clip) == (row.media, row.media[0].path)
    return row.turns[-1].parts


@pytest.mark.parametrize(
    "fields",
    [
        asking("<video>Who?", videos=["a.mp4"], images=[], audios=None),
        asking("<image>\nWho?", videos="a.mp4"),
        asking("Who?", video=["a.mp4"], audio={"path": None, "bytes": None}),
        asking("<video><audio>Who?", videos=["a.mp4"], audios=["a.mp4"]),
        asking("<|vision_start|><video><|vision_end|>\nWho?", videos=[{"path": "a.mp4", "bytes": None}]),
        asking("<image><image>\nWho?", video="a.mp4", audio="clips/a.mp4", images=2),
        asking(part("video_url", {"url": "file://a.mp4"}), "Who?"),
        asking(part("video_url", "a.mp4"), {"type": "input_text", "text": "Who?"}),
        asking({"type": "video", "url": "a.mp4", "fps": None, "image": None}, "Who?", video=float("nan")),
        asking({"type": "video"}, "Who?", videos=["a.mp4"]),
        asking(video(), part("audio", "a.mp4"), "Who?"),
        {"video": "a.mp4", "conversations": [{"role": "user", "content": "Who?"}]},
        {"conversations": asking(video(), "Who?")["messages"]},
        {"video": "a.mp4", "messages": [{"from": "human", "value": "<video>\nWho?"}]},
    ],
)
def test_one_clip_in_any_layout_gives_the_documented_prompt(fields):
    assert shown(fields) == (A, "Who?")


@pytest.mark.parametrize("url", ["file:///c/a%20b.mp4", "FILE://localhost/c/a b.mp4", "file:/c/a b.mp4"])
def test_a_file_url_is_its_path(url):
    assert shown(asking("Who?", video=url)) == (MediaRef("/c/a b.mp4"), "Who?")


@pytest.mark.parametrize(
    "fields, parts",
    [
        (asking(part("video", STILLS), "Who?"), (FRAMES, "Who?")),
        (asking("<image><image>Who?", video=STILLS), (FRAMES, "Who?")),
        (asking("<video><video>Who?", videos=[STILLS, "a.mp4"]), (FRAMES, A, "Who?")),
        (asking("Who?", video="1.jpg", image="1.jpg"), (MediaRef("1.jpg"), "Who?")),
        (asking("<image>\nWho?", image="x.png"), (X, "Who?")),
        (asking(part("image_url", {"url": "x.png", "detail": "auto"}), "Is <image> a tag?"), (X, "Is <image> a tag?")),
        (asking({"image": "x.png"}, {"audio": "s.wav"}, "Who?"), (X, S, "Who?")),
        (asking("Who? <audio>\n", audios=["s.wav"]), ("Who? ", S)),
        (asking(part("audio_url", {"url": "s.wav"}), "Who?"), (S, "Who?")),
        (asking("Who?", video=["a.mp4", "b.mp4"]), (A, B, "Who?")),
        (asking("Who?", audio="s.wav", video="a.mp4", images=["x.png", "y.png"]), (X, Y, A, S, "Who?")),
        (asking("<video>\nWho?", audio="s.wav", video="a.mp4", image="x.png"), (X, A, S, "Who?")),
        (
            asking("<audio>\n<video>\nIs <image> it?", audio="s.wav", video="a.mp4", image="x.png"),
            (S, A, "Is ", X, " it?"),
        ),
        (asking("A: <image>\nB: <image>\nWho?", videos=["a.mp4", "b.mp4"]), ("A: ", A, "\nB: ", B, "\nWho?")),
        (asking(" A: ", video(), " B: ", part("video", "b.mp4"), " Who? "), ("A: ", A, " B: ", B, " Who?")),
        (asking(part("image"), "or", part("image"), images=["x.png", "y.png"]), (X, "or", Y)),
        (asking(video(), part("video", "b.mp4"), "Who?", video="b.mp4"), (A, B, "Who?")),
        (asking("<video><audio><audio>Who?", videos=["a.mp4"], audios=["a.mp4", "s.wav"]), (A, S, "Who?")),
        (asking("(A) <image 2> (B) <|image_1|>", images=["x.png", "y.png"]), ("(A) ", Y, " (B) ", X)),
        (asking("Who is in <image 2>", images=["x.png", "y.png"]), (X, Y, "Who is in <image 2>")),
    ],
)
def test_media_of_every_kind_keep_the_rows_order(fields, parts):
    assert shown(fields) == parts


def test_media_across_turns():
    said = [
        ("system", "Judge each <image> alone."),
        ("user", "<video>Who?"),
        ("assistant", "Bo"),
        ("user", "<image>And?"),
    ]
    fields = {"messages": [{"role": r, "content": c} for r, c in said], "images": ["x.png"], "videos": ["a.mp4"]}
    contents = [message["content"] for message in parse(fields).messages("V", "I")]
    assert (contents, parse(fields).media) == (["Judge each <image> alone.", "VWho?", "Bo", "IAnd?"], (A, X))
    assert shown(fields, preset=PRESETS["legacy"]) == (A, X, "And?")


def test_every_path_is_located_and_the_clip_stays_as_written():
    row = parse(asking("Who?", videos=[STILLS], audio="s.wav"), locate=lambda path: MediaRef(f"/r/{path}"))
    assert row.media == (MediaRef("/r/1.jpg", frames=("/r/1.jpg", "/r/2.JPG")), MediaRef("/r/s.wav", "sound"))
    assert row.clip == "1.jpg"


def test_text_only_leaves_all_media_out_and_keeps_the_first_path():
    fields = asking("<audio><video>Who?", videos=["a.mp4"], audios=["s.wav"], fps=1, start_time="soon")
    row = parse(fields, text_only=True)
    assert (row.turns[0].parts, row.clip, media_of(fields, RowRules(text_only=True))) == (("Who?",), "s.wav", ())
    assert (
        parse(asking(part("image_url", "https://a/x.png"), "Who?"), text_only=True).messages()[0]["content"] == "Who?"
    )


@pytest.mark.parametrize("key", ["system", "System Prompt", "systemMessage", "system_instruction"])
def test_a_rows_system_text_opens_its_prompt(key):
    row = parse(asking("<video>Who?", video="a.mp4", **{key: " Be an umpire.\n"}))
    assert row.messages("V") == [{"role": "system", "content": "Be an umpire."}, {"role": "user", "content": "VWho?"}]
    assert len(parse(asking("Be an umpire. Who?", video="a.mp4", **{key: "Be an umpire."})).turns) == 1


@pytest.mark.parametrize(
    "settings, applied",
    [
        ({"fps": 0.5}, {"fps": 0.5}),
        ({"videoFps": "1", "max_frames": 16.0}, {"fps": 1, "max_frames": 16}),
        ({"max_num_frames": 8, "videoMaxFrames": 8}, {"max_frames": 8}),
        ({"nframes": 8}, {"fps": 0, "max_frames": 8}),
        ({"num_frames": 8, "max_frames": 32}, {"fps": 0, "max_frames": 8}),
        ({"video_start": 1.5, "video_end": "1:00"}, {"start": 1.5, "end": 60}),
        ({"video_start": 0, "video_end": " "}, {}),
        ({"sample_fps": 5, "fps": 1}, {"frame_rate": 5, "fps": 1}),
    ],
)
def test_frame_settings_apply_from_the_row_or_its_part(settings, applied):
    for fields in (asking(video(**settings), "Who?"), asking("Who?", video="a.mp4", **settings)):
        assert shown(fields) == (A._replace(**applied), "Who?")


def test_trim_gives_every_timed_medium_the_rows_stretch():
    fields = asking("Who?", image="x.png", video="a.mp4", audio="s.wav", start_time="0:01,5", end_time=4)
    assert shown(fields, trim=True) == (X, A._replace(start=1.5, end=4), S._replace(start=1.5, end=4), "Who?")
    assert shown(asking(video(video_end=4), "Who?", end_time="4", start_time=""), trim=True)[0] == A._replace(end=4)
    assert shown(asking(video(), "Who?", start_time=2), trim=True)[0] == A._replace(start=2)
    assert shown(asking(part("audio", "s.wav", audio_start=2), "Who?"))[0] == S._replace(start=2)


def test_a_stretch_is_not_followed_by_all_of_its_files_sound():
    assert shown(asking(video(video_end=4), part("audio", "a.mp4"), "Who?")) == (A._replace(end=4), "Who?")


def test_without_trim_the_times_are_labels():
    assert shown(asking(video(video_start=1), "Who?", start_time="set 2", end_time=-1))[0] == A._replace(start=1)


@pytest.mark.parametrize(
    "fields, problem, clip",
    [
        (asking("<video>Who?", videos=["a.mp4", "b.mp4"]), "1 <video> marker and 2 videos", "a.mp4"),
        (asking("<image><image>Who?", image="x.png"), "2 <image> markers and 1 image", "x.png"),
        (asking("<video><image>Who?", image="x.png"), "1 <video> marker and 0 videos", "x.png"),
        (asking("Is it <image 2>?", image="x.png"), "refers to <image 2> but has 1 image", "x.png"),
        (asking(part("image"), "Who?", images=["x.png", "y.png"]), "2 images, but its turns have 1", "x.png"),
        (asking(video(), part("video"), "Who?", videos=["b.mp4", "a.mp4"]), "b.mp4 where its video part", "a.mp4"),
        (asking("Who?", image="x.png", images=["y.png"]), "has `images`", "x.png"),
        (asking("Who?", video=["a.mp4", "1.jpg"]), "mixes stills and videos", "a.mp4"),
        (asking("Who?", videos=["a.mp4", "s3://b/b.mp4"]), "s3://b/b.mp4: a URL", "a.mp4"),
        (asking(part("video", ["1.jpg", None]), "Who?"), "should give a file's path", "1.jpg"),
        (asking(part("image_url", {"url": "data:image/png;base64,AAAA"}), "Who?"), "a data URL", None),
        (asking("Who?", images=["A" * 5000]), "the data itself", None),
        (asking(part("input_audio", {"data": "AAAA", "format": "wav"}), "Who?"), "holds `data`", None),
        (asking(part("image_url", {"url": "x.png", "detail": "low"}), "Who?"), "`detail`", "x.png"),
        (asking(video(max_pixels=100), "Who?"), "video part has `max_pixels`", "a.mp4"),
        (asking(video(fps=1, min_frames=4), "Who?"), "video part has `min_frames`", "a.mp4"),
        (asking(part("image", "x.png", fps=1), "Who?"), "image part has `fps`", "x.png"),
        (asking("Who?", audio="s.wav", nframes=8), "has `nframes`", "s.wav"),
        (asking(video(), "Who?", video_maxlen=8), "has `video_maxlen`", "a.mp4"),
        (asking(video(), "Who?", min_num_frames=8), "has `min_num_frames`", "a.mp4"),
        (asking(video(), "Who?", audio="a.mp4", audio_start=2), "has `audio_start`", "a.mp4"),
        (asking(video(), "Who?", fps=30, num_frames=900), "into `metadata` if they describe the file", "a.mp4"),
        (asking(video(fps=1, nframes=8), "Who?"), "`nframes` asks for 8 frames and `fps`", "a.mp4"),
        (asking(video(nframes=8), "Who?", max_frames=4), "8 frames and `max_frames`", "a.mp4"),
        (asking(video(fps=1), "Who?", video_fps=2), "`fps` is 1.0 and `video_fps` is 2.0", "a.mp4"),
        (asking(video(nframes=2.5), "Who?"), "`nframes` is 2.5, and should be a whole number", "a.mp4"),
        (asking(video(fps=True), "Who?"), "`fps` is True", "a.mp4"),
        (asking(video(), "Who?", start_time=3, end_time="0:03"), "not after its start", "a.mp4"),
        (asking(video(), "Who?", end_time=0), "not after its start", "a.mp4"),
        (asking(video(), "Who?", start_time="soon"), "`start_time`: 'soon' is not a time", "a.mp4"),
        (asking(video(video_start=0), "Who?", start_time=2), "`video_start` is 0.0 and `start_time`", "a.mp4"),
        (asking(video(), "Who?", system="Be brief.", system_prompt="Be kind."), "has `system_prompt`", "a.mp4"),
    ],
)
def test_a_row_that_cannot_be_shown_as_written_fails_and_keeps_its_clip(fields, problem, clip):
    row, media = parse(fields, trim=True), media_of(fields, RowRules(trim=True))
    assert problem in row.problem
    assert row.clip == clip == (media[0].path if media else None)


def random_row(rng):
    def some(choices, most):
        return dict(rng.sample(choices, rng.randint(0, most)))

    paths = ["a.mp4", "c/a.mp4", "b.mp4", "x.png", "file:///a.mp4", "http://a", None, 3, STILLS, ["a.mp4"], [STILLS]]
    settings = [("fps", 1), ("nframes", 4), ("video_start", 1), ("video_end", 2), ("fps", None), ("sample_fps", "?")]
    texts = ["Who?", "Who?", "<video>\nWho?", "<image>Who?", "Is <audio> <video>?", "<image 2> or <image 1>?", ""]

    def turn(role):
        kinds = rng.choices(["video", "video", "image", "audio", "video_url"], k=rng.choice([0, 0, 1, 1, 2]))
        parts = [{"type": k, rng.choice([k, "path"]): rng.choice(paths), **some(settings, 1)} for k in kinds]
        parts.insert(rng.randint(0, len(parts)), {"type": "text", "text": rng.choice(texts)})
        forms = [{"role": role, "content": parts}] * 3 + [{"from": role, "value": rng.choice(texts)}]
        return rng.choice([*forms, {"role": role, "content": []}])

    keys = [(key, rng.choice(paths)) for key in ("video", "video", "video-sound", "videos", "images", "audio")]
    turns = [turn(role) for role in rng.choice([["user"], ["user"], ["user", "user"], ["system", "user", "gpt"]])]
    labels = [("start_time", 1), ("end_time", "0:02"), ("system", "Be brief."), *settings[:3]]
    return {rng.choice(["conversation", "conversations", "messages"]): turns, **some(keys, 2), **some(labels, 1)}


def test_media_of_gives_the_media_of_every_row_that_can_be_asked():
    rng, seen = random.Random(0), set()
    for _ in range(8000):
        fields, flags = random_row(rng), [rng.random() < share for share in (0.1, 0.2, 0.5)]
        rules = RowRules(rng.choice(list(PRESETS.values())), *flags[:2], lambda path: MediaRef(f"/{path}"), flags[2])
        row, media = parse_row(0, fields, rules), media_of(fields, rules)
        assert row.problem or media == row.media, (fields, rules)
        assert row.clip is None or isinstance(row.clip, str)
        if row.media and not row.passed_over and (path := plain_clip(fields, rules.trim)):  # both take this short cut
            assert read_media(fields, rules.trim).media == (MediaRef(path),), (fields, rules)
        seen.add(len(row.media))
    assert seen >= {0, 1, 2, 3}


@pytest.mark.parametrize(
    "value, expected",
    [(68.04, 68.04), ("1:08.04", 68.04), (" 68,04 s", 68.04), ("01:02:03,500", 3723.5), ("90:00", 5400), (0, 0)]
    + [(blank, None) for blank in (None, " ", float("nan"))],
)
def test_times_as_people_type_them(value, expected):
    assert seconds(value) == expected


@pytest.mark.parametrize("value", [-1, "-1", True, float("inf"), [1], "1:60", "1:60:00", "00:00:01:12", "1,234", "2h"])
def test_what_is_no_time_or_may_be_two_is_refused(value):
    with pytest.raises(RowError, match="time"):
        seconds(value)
