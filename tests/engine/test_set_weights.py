"""Other weights under a running engine. A mixed model raises no error, so these compare logits."""

import shutil

import pytest
import torch

from avlm.engine.jobs import Sampling
from avlm.errors import RefusedError
from avlm.families.loaded import Placement
from tests.checkpoints import helpers
from tests.support import tiny_omni
from tests.support.engines import LogitsLog, answer_all, make_job
from tests.support.inputs import question_row


class Running:
    def __init__(self, placement, path, **values):
        spec, sources = helpers.trained_settings(path, batch_size=4, **values)
        self.model, self.log = helpers.family_of(spec).load(spec, sources, placement), LogitsLog()
        self.engine = self.model.start_engine(lambda *step: self.log(*step))

    def set_weights(self, path, **values):
        self.model = self.model.set_weights(*helpers.trained_settings(path, batch_size=4, **values))

    def logits(self):
        self.log, rows = LogitsLog(), [question_row(*row) for row in enumerate(helpers.QUESTIONS)]
        outcomes = answer_all(self.engine, [make_job(self.model.prompter, helpers.CLIP, rows, [4, 3], Sampling(4))])
        return torch.cat([self.log.of(outcomes[row.index]) for row in rows])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The first has what the fast engine takes shortcuts on: layer scales of one, and values exact in bfloat16."""
    first, second = tiny_omni.make_model().bfloat16().float(), tiny_omni.make_model(seed=1)
    for model, scale in ((first, 1), (second, 0.5)):
        for name, tensor in model.state_dict().items():
            if name.endswith("lambda1"):
                tensor.fill_(scale)
    return [tiny_omni.save_native(tmp_path_factory.mktemp("model"), model) for model in (first, second)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_set_of_weights_gives_the_logits_of_a_load_of_its_own(folders, device, dtype, tmp_path):
    (first, second), placement = folders, Placement(device, dtype, ranks_on_device=16)
    shape = tiny_omni.make_model().language_model.model.layers[0].mixer.in_proj.weight.shape
    adapter = helpers.save_adapter(tmp_path / "adapter", {helpers.IN_PROJ: helpers.low_rank(shape)})
    running = Running(placement, first)
    at_first = running.logits()
    for path, values in [(second, {}), (first, {"adapter_path": adapter}), (first, {"audio_scale_input": True})]:
        running.set_weights(path, **values)
        torch.testing.assert_close(logits := running.logits(), Running(placement, path, **values).logits())
        assert not torch.allclose(logits, at_first)
    running.set_weights(first)
    torch.testing.assert_close(running.logits(), at_first)


def test_weights_for_another_build_are_refused_before_any_is_set(folders, tmp_path):
    first, second = folders
    running = Running(Placement(torch.device("cpu"), torch.float32), first)
    before = running.logits()
    with pytest.raises(RefusedError, match="another vision tower"):
        running.set_weights(second, vision_projector_activation="relu")
    with pytest.raises(RefusedError, match="another engine"):
        running.set_weights(second, engine="plain")
    with pytest.raises(RefusedError, match="another config and video processor"):
        running.set_weights(helpers.fold(shutil.copytree(second, tmp_path / "folded")))
    assert running.logits().equal(before)
