"""What each value of `preprocessing` stands for. No other module knows their names."""

from typing import NamedTuple


class Preset(NamedTuple):
    """The choices by which one tool's view of a row differs from another's. The defaults are training's."""

    keeps_earlier_turns: bool = True  # else only the last question is asked
    keeps_parts_as_written: bool = True  # else a turn's clip comes first, and newlines join its texts
    whole_frame_rate: bool = False  # video_fps is rounded down
    frames_at_zero_fps: int = 0  # 0 is all of them
    uses_true_times: bool = True  # else the rate in a clip's header is trusted, even if its frames come unevenly
    jpeg_round_trip: bool = False
    builds_towers_as_trained: bool = True  # else as the model's config has them


PRESETS = {
    "training": Preset(),
    "legacy": Preset(
        keeps_earlier_turns=False,
        keeps_parts_as_written=False,
        whole_frame_rate=True,
        frames_at_zero_fps=8,
        uses_true_times=False,
        jpeg_round_trip=True,
        builds_towers_as_trained=False,
    ),
}
