"""What a medium's pictures and sound are read from: a still, a list of stills, a whole file or a stretch of one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av

from avlm.errors import RowError
from avlm.media import stretch_sound, stretch_video
from avlm.media.audio import read_sound, sound_track, stated_samples
from avlm.media.clip import Clip, MediaOptions, Sound
from avlm.media.containers import open_container
from avlm.media.frame_rule import FrameRule
from avlm.media.packets import Packets, list_packets, video_stream
from avlm.media.paths import Kind, as_spelt_on_disk, frame_files, is_still, require_clip_file
from avlm.media.recording import Recording, open_recording
from avlm.media.stills import choose_stills, read_still, read_stills
from avlm.media.stretch import Stretch
from avlm.media.timeline import Choice
from avlm.media.video import VideoDecoder

Skimmed = tuple[Choice, tuple[int, int]]  # with the frames' height and width


class Source:
    """Making one decodes nothing, and fails a medium that isn't there. It is silent unless it says otherwise."""

    def pictures(self) -> Clip:
        raise NotImplementedError

    def skim(self) -> Skimmed:
        clip = self.pictures()
        return Choice(clip.frame_indices, clip.fps, clip.ticks), (clip.frames.shape[1], clip.frames.shape[2])

    def sound(self, rate: int) -> Sound | None:
        return None

    def stated_samples(self, rate: int) -> int:
        return 0


@contextmanager
def open_source(path: str, options: MediaOptions, decode: VideoDecoder) -> Iterator[Source]:
    medium = options.medium._replace(path=(path := as_spelt_on_disk(path)))
    if files := frame_files(medium):
        yield _Stills(files, options)
        return
    require_clip_file(Path(path))
    if medium.frame_rate is not None:
        raise RowError("sample_fps is the rate of a list or folder of frames, and this is one file; remove it")
    if medium.kind == "image" or (medium.kind == "video" and is_still(path)):
        if medium.is_stretch:
            raise RowError("a still image has no stretch; remove the row's times, or set trim: false")
        yield _Still(path)
    elif medium.is_stretch:
        stretch = Stretch.of(medium)
        with open_recording(path) as recording:
            yield _Stretch(recording, stretch, options)
    else:
        yield _WholeFile(path, options, decode)


class _Still(Source):
    def __init__(self, path: str) -> None:
        self._path = path

    def pictures(self) -> Clip:
        return read_still(self._path)


class _Stills(Source):
    def __init__(self, files: list[str], options: MediaOptions) -> None:
        self._files, self._choice = choose_stills(files, options)

    def pictures(self) -> Clip:
        return Clip(read_stills(self._files), self._choice.indices, self._choice.fps)

    def skim(self) -> Skimmed:
        _, height, width, _ = read_stills(self._files[:1]).shape
        return self._choice, (height, width)


class _WholeFile(Source):
    def __init__(self, path: str, options: MediaOptions, decode: VideoDecoder) -> None:
        self._path, self._options, self._decode = path, options, decode
        if options.medium.kind == "sound" or not options.has_pictures:  # otherwise, listing its packets tells
            with open_container(path, for_frames=False) as container:
                _main_stream(container, options.medium.kind)

    def pictures(self) -> Clip:
        # For decord too: it would open a playlist, and its own errors name no cause.
        return self._decode(self._path, self._packets(), self._options.frame_rule)

    def skim(self) -> Skimmed:
        packets = self._packets()
        return packets.timeline.choose(self._options.frame_rule), packets.size

    def sound(self, rate: int) -> Sound | None:
        return read_sound(self._path, rate, self._options.seconds_in_context)

    def stated_samples(self, rate: int) -> int:
        return stated_samples(self._path, rate, self._options.seconds_in_context)

    def _packets(self) -> Packets:
        with open_container(self._path, for_frames=False) as container:
            return list_packets(container)


class _Stretch(Source):
    def __init__(self, recording: Recording, stretch: Stretch, options: MediaOptions) -> None:
        self._recording, self._stretch, self._options = recording, stretch, options
        recording.require_holds(stretch, _main_stream(recording.container, options.medium.kind))

    def pictures(self) -> Clip:
        return stretch_video.read_frames(self._recording, self._stretch, self._rule())

    def skim(self) -> Skimmed:
        packets = stretch_video.list_stretch(self._recording, self._stretch)
        return packets.timeline.choose(self._rule()), packets.size

    def sound(self, rate: int) -> Sound | None:
        return stretch_sound.read_sound(self._recording, self._stretch, rate, self._options.seconds_in_context)

    def stated_samples(self, rate: int) -> int:
        return stretch_sound.stated_samples(self._recording, self._stretch, rate, self._options.seconds_in_context)

    def _rule(self) -> FrameRule:
        if self._options.decoder != "pyav":
            raise RowError(f"video_decoder: {self._options.decoder} can't read a stretch; set video_decoder: pyav")
        return self._options.frame_rule


def _main_stream(container: av.container.InputContainer, kind: Kind) -> av.VideoStream | av.AudioStream:
    """The one that a medium of this kind can't do without."""
    if kind == "video":
        return video_stream(container)
    if (track := sound_track(container)) is None:
        raise RowError("it is given as sound, but has no sound track")
    return track
