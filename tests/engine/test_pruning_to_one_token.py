"""With one token a tubelet, pruning may leave a single placeholder, which can mark no span."""

import torch

from avlm.engine.jobs import Sampling
from tests.engine.test_pruning import LONG, QUESTIONS, on_engine
from tests.support.tiny_omni import make_model, make_processor, stock_inputs, stock_logits


def test_the_logits_are_those_of_transformers():
    model, processor = make_model(), make_processor(patches=4)
    model.video_pruning_rate = 0.85
    for request, tokens, logits in on_engine("fast", model, processor, LONG, 0.85, Sampling(2)):
        assert (request.tokens == processor.image_token_id).sum() == 1
        expected = stock_logits(model, stock_inputs(processor, LONG, QUESTIONS[request.key]), tokens)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
