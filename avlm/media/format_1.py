"""Tells which clips a run of format 1 showed otherwise than a run does today."""

from dataclasses import replace
from functools import partial

from avlm.media.audio import sound_track
from avlm.media.clip import MediaOptions
from avlm.media.containers import open_container
from avlm.media.packets import list_packets
from avlm.media.paths import is_still
from avlm.media.reader import usable_file
from avlm.media.timeline import Timeline
from avlm.media.video import choose_with_decord, open_with_decord


def was_shown_otherwise(path: str, options: MediaOptions) -> bool:
    """Format 1 took the sound track that FFmpeg's library thinks best, and true times for any error over a frame.

    Only a clip's first picture is decoded. One that can't be read today raises a `RowError`.
    """
    if is_still(path):
        return False
    with usable_file(path) as path, open_container(path, for_frames=False) as container:
        best, track = container.streams.best("audio"), sound_track(container)
        if options.sampling_rate and best and track and best.index != track.index:
            return True
        timeline = list_packets(container).timeline
        choose = partial(choose_with_decord, open_with_decord(path)) if options.decoder == "decord" else Timeline.choose
        return choose(replace(timeline, tolerance=0), options.rule) != choose(timeline, options.rule)
