"""NVDEC gives exactly the CPU's frames, or declines the clip. Without a GPU, all around it runs on a stand-in."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial

import av
import numpy as np
import pytest

from avlm.errors import RowError
from avlm.media.clip import MediaOptions
from avlm.media.frame_rule import FrameRule
from avlm.media.nvdec import MAX_LANES, DeclinedError, relay
from avlm.media.nvdec.frames import read_clip_with
from avlm.media.nvdec.relay import decode_through, serve_run
from avlm.media.pool import DecodePool
from avlm.media.reader import read_clip
from avlm.media.worker import receive
from tests.media import nvdec_stand_in
from tests.media.test_reader import remux
from tests.support.inputs import write_clip
from tests.support.waiting import wait_until

OPTIONS = MediaOptions(FrameRule(4, 128), sampling_rate=16000)
PYRAMID = "bframes=3:b-adapt=0:b-pyramid=normal:scenecut=0"
OPEN_GOP = f"{PYRAMID}:keyint=12:open-gop=1"


def write(path, x264=PYRAMID, size=(320, 180), frames=40, codec="libx264", pix_fmt="yuv420p", turn=0, seed=0):
    """A pan over coloured noise, so that any slip in a plane or a frame shows."""
    width, height = size
    scene = np.random.default_rng(seed).integers(0, 256, (height // 4 + frames, width // 4 + frames, 3), np.uint8)
    scene = scene.repeat(4, 0).repeat(4, 1)
    options = {
        "libx264": {"preset": "veryfast", "x264-params": f"{x264}:threads=1"},
        "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"},
        "libvpx-vp9": {"cpu-used": "8", "deadline": "realtime"},
    }[codec]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options, width=width, height=height, pix_fmt=pix_fmt)
        if turn:
            stream.set_display_rotation(turn, hflip=turn == 180)
        for n in range(frames):
            picture = scene[n : n + height, 3 * n : 3 * n + width].copy()
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        container.mux(stream.encode(None))
    return path


def rewrite(source, target, victim, change):
    """`change` takes the bytes of the packet with that number, and gives others, or None to lose it."""
    with av.open(str(source)) as reader, av.open(str(target), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for number, old in enumerate(packet for packet in reader.demux(video=0) if packet.size):
            if (data := change(bytes(old)) if number == victim else bytes(old)) is not None:
                new = av.Packet(data)
                new.pts, new.dts, new.time_base, new.is_keyframe = old.pts, old.dts, old.time_base, old.is_keyframe
                new.stream = stream
                writer.mux(new)
    return target


def changed(number, change, **encoding):
    return lambda path: rewrite(write(path.with_stem("source"), **encoding), path, number, change)


def cut(path, x264, **how):
    return remux(write(path.with_stem("whole"), x264), path, **how)


def tagged_in_its_container(path):
    with av.open(str(write(path.with_stem("untagged")))) as reader, av.open(str(path), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2  # BT.709, full
        for packet in (packet for packet in reader.demux() if packet.size):
            packet.stream = stream
            writer.mux(packet)
    return path


def retagged_midway(path):
    first = write(path.with_stem("first"), f"{PYRAMID}:colormatrix=bt709")
    second = cut(path.with_stem("second"), f"{PYRAMID}:colormatrix=smpte170m", shift=-2)
    path.write_bytes(first.read_bytes() + second.read_bytes())
    return path


def with_message(topic, content):
    unit = bytes([6, topic, len(content), *content, 0x80])
    return lambda data: len(unit).to_bytes(4) + unit + data


def x264(parameters, **more):
    return partial(write, x264=parameters, **more)


TAKEN = {
    "pyramid.mp4": write,
    "pyramid.mkv": write,
    "pyramid.ts": write,
    "with sound.mp4": partial(write_clip, frames=30),
    "baseline.mp4": x264("cabac=0:bframes=0:8x8dct=0:weightp=0"),
    "key frames.mp4": x264(f"{PYRAMID}:keyint=5"),
    "key frames.ts": x264(f"{PYRAMID}:keyint=9"),
    "only key frames.mp4": x264("keyint=1"),
    "open gop.mp4": x264(OPEN_GOP),
    "open gop.ts": x264(OPEN_GOP),
    "capture.ts": partial(cut, x264=OPEN_GOP, keep=lambda packet: packet.dts * packet.time_base > 0.2),
    "edit list.mp4": partial(cut, x264=f"{PYRAMID}:keyint=12", shift=Fraction(17, 25)),
    "many references.mp4": x264("ref=16:bframes=8:weightp=2"),
    "slices and matrices.mp4": x264(f"{PYRAMID}:slices=3:cqm=jvt"),
    "timing messages.ts": x264(f"{PYRAMID}:pic-struct=1:nal-hrd=cbr:bitrate=900:vbv-bufsize=900:sar=7/5:chromaloc=1"),
    "full range.mp4": x264(PYRAMID, pix_fmt="yuvj420p"),
    "bt709.mp4": x264(f"{PYRAMID}:colormatrix=bt709:colorprim=bt709:transfer=bt709"),
    "bt601.mp4": x264(f"{PYRAMID}:colormatrix=smpte170m"),
    "bt2020.mp4": x264(f"{PYRAMID}:colormatrix=bt2020c:fullrange=on"),
    "tagged outside.mkv": tagged_in_its_container,
    "turned.mov": partial(write, turn=90),
    "mirrored.mov": partial(write, turn=180),
    "odd size.mp4": partial(write, size=(322, 246)),
    "1080p.mp4": partial(write, size=(1920, 1080), frames=6),
}
DECLINED = {
    "hevc.mp4": (partial(write, codec="libx265", frames=3), "not H.264"),
    "vp9.webm": (partial(write, codec="libvpx-vp9", frames=3), "not H.264"),
    "untimed.avi": (write, "no times"),
    "ten bits.mp4": (partial(write, pix_fmt="yuv420p10le", frames=3), "8-bit 4:2:0"),
    "444.mp4": (partial(write, pix_fmt="yuv444p", frames=3), "8-bit 4:2:0"),
    "lossless.mp4": (x264("qp=0", frames=3), "profile"),
    "interlaced.ts": (x264("interlaced=1", frames=3), "interlaced"),
    "flagged as interlaced.mp4": (x264("fake-interlaced=1", frames=3), "interlaced"),
    "1440p.mp4": (partial(write, size=(2560, 1440), frames=1), "too large"),
    "retagged.ts": (retagged_midway, "changes midway"),
    "fields later.mp4": (changed(5, with_message(1, b"\x32"), x264="pic-struct=1"), "fields"),
    "film grain.mp4": (changed(5, with_message(19, b"\xc0")), "film grain"),
    "lost picture.mp4": (changed(5, lambda data: None), "picture is missing"),
    "wiped.mp4": (changed(5, lambda data: data[:-9] + bytes(4) + data[-5:]), "wiped"),
    "cut packet.mp4": (changed(5, lambda data: data[:-9]), "framing"),
    "doubled.mp4": (changed(5, lambda data: data * 2), "one whole picture"),
}


@pytest.fixture(scope="module")
def pool(gpu):
    with closing(DecodePool(0, timeout=10, gpu=gpu.index)) as pool:
        yield pool


def read_on_gpu(pool, path, options=OPTIONS):
    """The clip, or why it was declined."""
    lanes = pool.lanes
    wait_until(lambda: lanes.idle or lanes.problem, 30)
    assert not lanes.problem
    before = lanes.declined.copy()
    return lanes.read(lanes.idle.pop(), str(path), options, pool.timeout) or next(iter(lanes.declined - before))


@contextmanager
def relayed(decoder):
    def serve():
        with theirs, suppress(EOFError):
            while True:
                serve_run(theirs, decoder)

    ours, theirs = socket.socketpair()
    with ThreadPoolExecutor(1) as thread, ours:
        thread.submit(serve)
        yield partial(decode_through, ours)


@pytest.fixture(scope="module")
def stand_in():
    with relayed(nvdec_stand_in.Decoder()) as decode:
        yield decode


def read_on_stand_in(decode, path, options=OPTIONS):
    try:
        return read_clip_with(decode, str(path), options)
    except RowError as error:
        return str(error).removeprefix(f"{path}: ")


@pytest.fixture(params=["stand-in", "gpu"])
def read(request):
    if request.param == "gpu":
        return partial(read_on_gpu, request.getfixturevalue("pool"))
    return partial(read_on_stand_in, request.getfixturevalue("stand_in"))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    makers = TAKEN | {name: make for name, (make, _) in DECLINED.items()}
    return cache(lambda name: makers[name](tmp_path_factory.mktemp("clip") / name))


def difference(clip, path, options=OPTIONS):
    """From what the CPU makes of the file, in words."""
    if isinstance(clip, str):
        return f"declined: {clip}"
    try:
        expected = read_clip(str(path), options)
    except RowError as error:
        return f"only the CPU fails it: {error}"
    if (clip.frame_indices, clip.fps, clip.ticks) != (expected.frame_indices, expected.fps, expected.ticks):
        return f"frames {clip.frame_indices}, and not {expected.frame_indices}"
    if not np.array_equal(clip.frames, expected.frames):
        return f"frames differ by up to {np.abs(clip.frames.astype(int) - expected.frames).max((1, 2, 3))}"
    return None if np.array_equal(clip.sound, expected.sound) else "the sound differs"


@pytest.mark.parametrize("name", TAKEN)
def test_the_frames_are_the_cpus(read, clips, name):
    assert difference(read(clips(name)), clips(name)) is None


@pytest.mark.parametrize("name", ["pyramid.mp4", "key frames.ts", "open gop.mp4"])
@pytest.mark.parametrize("rule", [FrameRule(0, 0), FrameRule(2, 3), FrameRule(2, 1)], ids=["all", "three", "one"])
def test_the_frames_are_the_cpus_by_any_rule(read, clips, name, rule):
    options = replace(OPTIONS, rule=rule, jpeg_round_trip=rule.max_frames == 3)
    assert difference(read(clips(name), options), clips(name), options) is None


@pytest.mark.parametrize("name", DECLINED)
def test_what_might_differ_is_declined_and_leaves_the_lane_fit_for_the_next(read, clips, name):
    answer = read(clips(name))
    assert isinstance(answer, str)
    assert DECLINED[name][1] in answer
    assert difference(read(clips("pyramid.mp4")), clips("pyramid.mp4")) is None


def test_a_decoder_that_disagrees_about_the_first_picture_is_not_believed(clips):
    class Swapping(nvdec_stand_in.Decoder):
        def decode(self, pictures, size, keep):
            super().decode(pictures, size, lambda time, luma, chroma: keep(time, luma, chroma[:, 1:]))

    with relayed(Swapping()) as decode:
        for _ in range(2):
            assert read_on_stand_in(decode, clips("pyramid.mp4")) == "its first picture is not the CPU's"


def test_a_decoder_that_gives_up_midway_tells_the_lane_why(clips):
    class GivingUp:
        def decode(self, pictures, size, keep):
            next(pictures)
            raise DeclinedError("it saw damage")

    with relayed(GivingUp()) as decode:
        for _ in range(2):
            assert read_on_stand_in(decode, clips("pyramid.mp4")) == "it saw damage"


def test_a_relay_that_fails_midway_is_never_read_again(clips, monkeypatch):
    def receive_no_frame(connection):
        if isinstance(message := receive(connection), tuple) and len(message) == 3:
            monkeypatch.undo()
            raise MemoryError
        return message

    with relayed(nvdec_stand_in.Decoder()) as decode:
        monkeypatch.setattr(relay, "receive", receive_no_frame)
        assert "MemoryError" in read_on_stand_in(decode, clips("pyramid.mp4"))
        assert read_on_stand_in(decode, clips("pyramid.mp4")) == "Bad file descriptor"


def test_times_that_belie_the_order_of_display_are_declined(pool, clips, tmp_path):
    with av.open(str(clips("pyramid.mp4"))) as reader, av.open(str(tmp_path / "clip.mp4"), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for number, packet in enumerate(packet for packet in reader.demux() if packet.size):
            packet.pts = packet.dts = number * packet.duration
            packet.stream = stream
            writer.mux(packet)
    assert read_on_gpu(pool, tmp_path / "clip.mp4") == "its times are not in its pictures' order"


def test_all_lanes_at_once_reuse_their_decoders_for_other_clips(pool, clips):
    names = ["pyramid.mp4", "baseline.mp4", "bt709.mp4", "many references.mp4", "odd size.mp4", "key frames.ts"]
    paths = random.Random(0).choices([clips(name) for name in names], k=8 * MAX_LANES)
    wait_until(lambda: len(pool.lanes.idle) == MAX_LANES, 30, lambda: pool.lanes.problem)
    with ThreadPoolExecutor(MAX_LANES) as threads:
        assert set(threads.map(lambda path: difference(read_on_gpu(pool, path), path), paths)) == {None}


def flip_a_bit(draw, data, among=slice(4, None)):
    place = draw.choice(range(len(data))[among])
    return data[:place] + bytes([data[place] ^ 1 << draw.randrange(8)]) + data[place + 1 :]


def overwrite(draw, data):
    place = draw.randrange(5, len(data))
    return (data[:place] + draw.randbytes(32) + data[place + 32 :])[: len(data)]


def cut_a_slice_short(draw, data):
    unit = data[4 : draw.randrange(6, len(data))]
    return len(unit).to_bytes(4) + unit


DAMAGE = {
    "bit": flip_a_bit,
    "header": partial(flip_a_bit, among=slice(4, 10)),
    "bytes": overwrite,
    "short": cut_a_slice_short,
    "lost": lambda draw, data: None,
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("name", ["pyramid.mp4", "baseline.mp4"])
def test_a_damaged_clip_is_declined_or_gives_the_cpus_frames(pool, clips, tmp_path, name, kind):
    faults = {}
    for seed in range(8):
        draw = random.Random(f"{kind} {seed}")
        victim, harm = draw.randrange(1, 40), partial(DAMAGE[kind], draw)
        path = rewrite(clips(name), tmp_path / f"{seed}.mp4", victim, harm)
        answer = read_on_gpu(pool, path)
        print(f"seed {seed}, packet {victim}: {answer if isinstance(answer, str) else 'taken'}")
        if not isinstance(answer, str) and (fault := difference(answer, path)):
            faults[seed] = fault
    assert faults == {}
    assert difference(read_on_gpu(pool, clips(name)), clips(name)) is None
