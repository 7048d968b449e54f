import pytest
import torch

from avlm.checks.agreement import Agreement, RowComparison


def agreement(clips, dtype, noise):
    rows = [[RowComparison(1, [distance] * 32, "", "", True, True) for distance in clip] for clip in clips]
    return Agreement(rows, 0, dtype, noise)


def agrees_after(openings, same_first_token=False):
    """In bf16, with a limit of 0.15. After its opening, each row lies as far as rounding alone."""
    texts = "a", "b", False, same_first_token
    rows = [[RowComparison(1, [*opening, *[0.05] * 28], *texts) for opening in clip] for clip in openings]
    return Agreement(rows, 0, torch.bfloat16, 0.05).is_within_limits


@pytest.mark.parametrize(
    ("openings", "agrees"),
    [
        pytest.param([[[0.05, 0.4]] * 2, [[]] * 2], True, id="one far step in each row of a clip"),
        pytest.param([[[0.4]]], True, id="the only row's first step"),
        pytest.param([[[1.4]]], False, id="an unrelated first step"),
        pytest.param([[[0.4]]] * 3, False, id="every row's first step"),
        pytest.param([[[0.05, 0.4]]] * 3, False, id="every row's second step"),
        pytest.param([[[0.05, 0.4, 0.4, 0.4]], [[]], [[]]], False, id="one clip's first decoded steps"),
    ],
)
def test_rounding_may_move_a_few_early_steps_far_but_not_most(openings, agrees):
    assert agrees_after(openings) == agrees


def test_one_far_first_step_passes_if_it_chose_the_same_token():
    assert agrees_after([[[1.4], [], []]], same_first_token=True)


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
