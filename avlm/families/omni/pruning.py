"""Drops the video tokens that changed least since the tubelet before, exactly as transformers does.

The host knows how many go, and only the device knows which. They move the frame labels between them, so the whole
span from the first video token to the last, labels included, is arranged on the device.
"""

import torch
import torch.nn.functional as F

from avlm.engine.devices import upload
from avlm.engine.jobs import Tokens

SPAN = "video_span"  # among a video's tensors: the span's tokens before pruning
_ALWAYS_KEPT = 255  # the first tubelet's score. The others' are at most 2


def kept_count(tubelets: int, tokens_each: int, rate: float) -> int:
    return max(tokens_each, int(tubelets * tokens_each * (1 - rate)))


def dropped_places(places: Tokens, tubelets: int, rate: float) -> Tokens:
    """Without these of a video's placeholders, a prompt is as long as the pruned one, with its span in the same place.

    The labels stay, as penalties see them.
    """
    count = kept_count(tubelets, len(places) // tubelets, rate)
    return places[count - 1 : -1] if count > 1 else places[1:]


def pruned_span(
    video: torch.Tensor, span: torch.Tensor, embed: torch.nn.Module, placeholder: int, rate: float
) -> torch.Tensor:
    """The span's embeddings, from `video` of (tubelets, tokens, width). The host waits for nothing."""
    if (count := kept_count(len(video), video.shape[1], rate)) == 1:  # one placeholder can mark no span of labels
        return video[0]
    # In the model's dtype, where bf16 makes many ties. They go to the earlier token.
    change = 1 - F.cosine_similarity(video[1:], video[:-1], dim=-1)
    scores = F.pad(change, (0, 0, 1, 0), value=_ALWAYS_KEPT).flatten()
    kept = scores.argsort(descending=True, stable=True)[:count]

    is_video = span == placeholder  # on the host
    places, labels = (upload(mask.nonzero()[:, 0], video.device) for mask in (is_video, ~is_video))
    embeddings: torch.Tensor = embed(upload(span, video.device)).index_copy_(0, places, video.flatten(0, 1))
    return embeddings[torch.cat([labels, places[kept]]).sort().values]
