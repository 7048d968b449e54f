import pytest
import torch

from avlm.inference.common.checks.agreement import Agreement, RowComparison


def agreement(clips, dtype, noise):
    rows = [[RowComparison(1, [distance] * 32, [distance] * 4, "", "", True) for distance in clip] for clip in clips]
    return Agreement(rows, 0, dtype, noise)


@pytest.mark.parametrize(
    ("last_clip", "agrees"),
    [([4e-4, 5e-3], True), ([5e-3, 5e-3], False), ([5e-3], False), ([4e-4, 0.05], False)],
)
def test_in_float32_one_row_may_lie_further_than_a_whole_clip(last_clip, agrees):
    assert agreement([[2e-4, 2e-4], [4e-4, 4e-4], last_clip], torch.float32, None).is_within_limits == agrees


@pytest.mark.parametrize(("distance", "agrees"), [(0.5, True), (1.4, False)])
def test_a_row_of_unrelated_logits_fails_however_large_the_rounding(distance, agrees):
    assert agreement([[0.06, 0.06, distance]], torch.bfloat16, 0.09).is_within_limits == agrees


def test_in_half_precision_half_of_a_clips_rows_can_fail_it():
    assert not agreement([[0.01] * 4, [0.01] * 4, [0.01, 0.01, 0.2, 0.2]], torch.bfloat16, 0.01).is_within_limits
