import pytest
from hypothesis import given
from hypothesis import strategies as st

from avlm.media.frame_rule import FrameRule
from tests.support.inputs import frame_rule


@pytest.mark.parametrize(
    "count, source_fps, rule, expected",
    [
        (150, 30, FrameRule(2, 128), [0, 17, 33, 50, 66, 83, 99, 116, 132, 149]),
        (6, 2, FrameRule(1, 128), [0, 2, 5]),  # 2.5 rounds to the even 2
        (3000, 25, FrameRule(2, 4), [0, 1000, 1999, 2999]),
        (100, 25, frame_rule(0, 128, "legacy"), [0, 14, 28, 42, 57, 71, 85, 99]),
        (100, 25, frame_rule(0.5, 128, "legacy"), [0, 14, 28, 42, 57, 71, 85, 99]),
        (100, 25, FrameRule(0.5, 128), [0, 99]),
        (100, 25, FrameRule(1.5, 128), [0, 20, 40, 59, 79, 99]),
        (100, 25, frame_rule(1.5, 128, "legacy"), [0, 33, 66, 99]),
        (100, 25, FrameRule(0, 3), [0, 50, 99]),
        (6, 30, FrameRule(1, 32), [0]),
        (3, 1, FrameRule(2, 0), [0, 1, 2]),
        (3, 1, FrameRule(1e308, -1), [0, 1, 2]),
    ],
)
def test_known_cases(count, source_fps, rule, expected):
    assert rule.indices(count, source_fps) == expected


@given(st.integers(1, 20000), st.floats(1, 240), st.floats(0, 60), st.integers(-1, 256), st.booleans())
def test_frames_rise_from_the_first_to_the_last_within_the_cap(count, source_fps, fps, cap, legacy):
    indices = frame_rule(fps, cap, "legacy" if legacy else "training").indices(count, source_fps)
    assert indices == sorted(set(indices))
    assert (indices[0], indices[-1]) == (0, count - 1 if len(indices) > 1 else 0)
    assert cap <= 0 or len(indices) <= cap
