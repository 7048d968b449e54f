"""A loaded model that takes many runs. A mixed model raises no error, so each is compared with a load of its own."""

from itertools import combinations

import torch

from avlm.engine.jobs import Sampling
from avlm.families.loaded import Placement
from tests.checkpoints import helpers
from tests.support.engines import LogitsLog, answer_all, make_job
from tests.support.inputs import question_row

TOLERANCE = 1e-5
CPU = torch.device("cpu")
ROWS = [question_row(*row) for row in enumerate(helpers.QUESTIONS)]


class Running:
    """A load with its engine started."""

    def __init__(self, path, device=CPU, dtype=torch.float32, **values):
        self.path = path
        spec, sources = self.settings(**values)
        self.first = helpers.family_of(spec).load(spec, sources, Placement(device, dtype, ranks_on_device=16))
        self.engine = self.first.start_engine(lambda *step: self.log(*step))

    def settings(self, **values):
        return helpers.trained_settings(self.path, batch_size=4, **values)

    def variant(self, **values):
        return self.first.variant(*self.settings(**values))

    def job(self, model, clip=helpers.CLIP):
        return make_job(model.prompter, clip, ROWS, [3, 2], Sampling(3))

    def logits(self, model=None, job=None):
        """Of the first run as it was loaded, or of a variant."""
        if model:
            model.apply()
        self.log = LogitsLog()
        outcomes = answer_all(self.engine, [job or self.job(model or self.first)])
        return torch.cat([self.log.of(outcomes[row.index]) for row in ROWS])


def assert_same(logits, expected):
    torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)


def assert_each_is_a_load_of_its_own(path, runs, device=CPU, dtype=torch.float32, **common):
    """With `runs` A, B, C as settings by name, one load answers as A, B, A, C, A and then as C, B, A."""
    own = {name: Running(path, device, dtype, **common | values).logits() for name, values in runs.items()}
    for one, other in combinations(own, 2):
        assert (own[one][0] - own[other][0]).abs().max() > 100 * TOLERANCE, f"{one} and {other} can't be told apart"
    first, *others = runs
    running = Running(path, device, dtype, **common | runs[first])
    variants = {name: running.variant(**common | runs[name]) for name in others} | {first: running.first}

    assert_same(running.logits(), own[first])  # making variants changed nothing
    for name in [*(name for other in others for name in (other, first)), *reversed(runs)]:
        assert_same(running.logits(variants[name]), own[name])
    return running
