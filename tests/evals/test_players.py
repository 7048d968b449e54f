"""The report on stretches, images, frames and sound: its strips, and its players in a real browser."""

import threading
import wave
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from playwright.sync_api import expect

from avlm.evals.comparison.gather import gather
from avlm.evals.report.page import write_report
from avlm.evals.report.players import find_players
from tests.evals.folders import record, write_run
from tests.evals.test_report import shown_number, strips_of
from tests.support.inputs import numbered_frame, write_clip

ODD_NAME = 'a:b #1?t=2 100%25 \\ "é" <i>\'.mp4'
PLAYED = "media => [media.played.length, media.played.start(0), media.played.end(0)]"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A page on a stretch of a match, on sound alone, and on a clip in a format that no browser plays."""
    folder = tmp_path_factory.mktemp("site")
    (clips := folder / "clips").mkdir()
    write_clip(clips / "match.mp4", frames=60).rename(clips / ODD_NAME)
    write_clip(clips / "old.avi", frames=10, sound=False, codec="mpeg4")
    with wave.open(str(clips / "call.wav"), "w") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))
    rows = [
        record(0, frame_indices=[0, 4], media=[{"path": f"/gone/{ODD_NAME}", "start": 2.5, "end": 3}]),
        record(1, **{"video-sound": "old.avi"}),
        record(2, frame_indices=[], media=[{"path": "/gone/call.wav", "kind": "sound"}]),
    ]
    (folder / "scratch/outputs").mkdir(parents=True)
    (folder / "outputs").symlink_to("scratch/outputs")
    return write_report([write_run(folder / "outputs/run", rows, video_root="/gone")], video_root=clips)


@pytest.fixture
def reader(browser):
    with browser.new_page(offline=True) as page:
        yield page


def test_a_stretch_is_fetched_when_asked_for_and_plays_with_sound_from_its_start_to_its_end_each_time(site, reader):
    fetched = []
    reader.on("request", lambda request: request.resource_type == "media" and fetched.append(request.url))
    reader.goto(site.as_uri())
    expect(reader.locator(".player button")).to_have_count(3)
    assert fetched == []
    reader.get_by_role("button", name=f"Play {ODD_NAME}, 0:02.5 to 0:03").click()
    video = reader.locator("video")
    wait = "media => new Promise((done) => { const look = () => media.paused && media.currentTime >= 3 ? done() : setTimeout(look, 20); look(); })"  # noqa: E501
    video.evaluate(wait)
    ranges, first, last = video.evaluate(PLAYED)
    assert (ranges, first) == (1, 2.5)
    assert 3 <= last < 6
    assert len(set(fetched)) == 1
    assert video.evaluate("media => !media.muted && media.webkitAudioDecodedByteCount > 0")
    again = "media => new Promise((done) => { media.onseeking = () => done(media.currentTime); media.play(); })"
    assert video.evaluate(again) == 2.5


def test_sound_plays_by_the_pages_real_path_too_and_a_format_that_does_not_leaves_its_frames(site, reader):
    reader.goto(site.resolve().as_uri())
    reader.get_by_role("button", name="Play call.wav").click()
    expect(reader.locator("audio")).to_have_js_property("ended", True)
    reader.get_by_role("button", name="Play old.avi").click()
    card = reader.locator("article", has_text="old.avi can't be played")
    expect(card.locator("img")).to_have_count(2)
    expect(card.locator("video")).to_have_count(0)


def test_a_moved_page_says_so_and_shows_the_stretchs_frames(site, reader, tmp_path):
    (moved := tmp_path / "report.html").write_bytes(site.read_bytes())
    reader.goto(moved.as_uri())
    reader.locator(".player button").first.click()
    card = reader.locator("article", has_text="can't be played: the page has moved")
    expect(card).to_be_visible()
    sources = card.locator("img").evaluate_all("pictures => pictures.map(picture => picture.src)")
    assert list(map(shown_number, sources)) == [25, 29]


def test_a_server_without_ranges_plays_whole_files_and_never_the_wrong_stretch(site, browser):
    handler = partial(SimpleHTTPRequestHandler, directory=site.parents[2])
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, browser.new_page() as page:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}/outputs/run/report.html")
        page.get_by_role("button", name="Play call.wav").click()
        expect(page.locator("audio")).to_have_js_property("ended", True)
        page.get_by_role("button", name="0:02.5 to 0:03").click()
        expect(page.locator("article", has_text="allows no seeking")).to_be_visible()
        server.shutdown()


def test_each_kind_of_medium_has_its_own_strip_and_a_blind_run_has_none(tmp_path):
    write_clip(tmp_path / "0.mp4", frames=40, sound=False)
    (tmp_path / "frames").mkdir()
    stills = [str(tmp_path / f"frames/{number}.png") for number in range(1, 10)]
    for number, path in enumerate(stills, start=1):
        Image.fromarray(numbered_frame(number)).save(path)
    clip, image = {"path": str(tmp_path / "0.mp4")}, {"path": stills[4], "kind": "image"}
    shown = [
        ([1, 7], [clip | {"start": 1, "end": 2, "max_frames": 2, "fps": 1}, image, clip | {"start": 3.7}]),
        ([0, 2], [{"path": stills[8], "frames": stills[::-1]}]),
        ([0, 2], [{"path": str(tmp_path / "frames"), "frame_rate": 3, "start": 1}]),
        ([0], [{"path": "call.wav", "kind": "sound"}, image]),
    ]
    rows = [record(number, frame_indices=seen, media=media) for number, (seen, media) in enumerate(shown)]
    blind = write_run(tmp_path / "blind", [row | {"frame_indices": []} for row in rows], include_video=False)
    made = strips_of(write_run(tmp_path / "run", rows, include_video=True), blind)
    numbers = [[shown_number(source) for _, source in strip["frames"]] for strip in made.strips]
    assert [[(numbers[strip], runs) for strip, runs in own] for own in made.of_rows.values()] == [
        [([11, 17], [0]), ([5], [0]), ([37, 38, 39], [0])],
        [([9, 7], [0])],
        [([4, 6], [0])],
        [([5], [0])],
    ]
    assert made.note.endswith("5 of 5 clips, at most 12 of each. No frames were shown in blind (include_video: false).")


def test_a_text_only_run_adds_neither_the_whole_match_nor_a_clip_that_never_reached_a_model(tmp_path):
    stretch = {"path": str(write_clip(tmp_path / "0.mp4", sound=False)), "start": 1}
    rows = [record(0, frame_indices=[3], media=[{"path": "call.wav", "kind": "sound"}, stretch])]
    folders = [
        write_run(tmp_path / "run", rows, video_root=str(tmp_path)),
        write_run(tmp_path / "text", [record(0, frame_indices=[])], video_root=str(tmp_path), text_only=True),
    ]
    assert [player["start"] for player in find_players(gather(folders), tmp_path, None)["players"]] == [1]
    made = strips_of(*folders)
    assert [shown_number(source) for _, source in made.strips[0]["frames"]] == [13]
    assert made.note.endswith("1 of 1 clips, at most 12 of each. No frames were shown in text (text_only: true).")
