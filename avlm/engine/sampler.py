"""The choice of the next token for many rows at once. It never waits for the device."""

from collections.abc import Sequence
from types import ModuleType

import torch

from avlm.engine.devices import upload, upload_integers
from avlm.engine.jobs import NO_TOKEN, Request
from avlm.engine.kernels import twins
from avlm.engine.kernels.arguments import SPLIT_MIX, Lottery, signed
from avlm.engine.penalties import Penalties

Step = tuple[Request, int]  # a request, and the number of tokens that it has


def random_state(request: Request, step: int) -> int:
    """Each step has its own 2^32 numbers of the request's stream."""
    return signed(request.random_stream + (step << 32) * SPLIT_MIX[0])


class Sampler:
    """The state of choosing, for rows in numbered slots."""

    def __init__(self, slots: int, device: torch.device, kernels: ModuleType = twins) -> None:
        self.last_token = torch.zeros(slots, dtype=torch.int64, device=device)
        self._device, self._kernels = device, kernels
        self._next_steps: dict[int, Step] = {}
        self._penalties = Penalties(slots, device)
        self._thought_has_ended = torch.zeros(slots, dtype=torch.bool, device=device)  # within its limit

    def begin(self, slot: int, request: Request, generated: Sequence[int] = ()) -> None:
        self._next_steps[slot] = request, len(generated)
        self._penalties.begin(slot, request, generated)
        if (thought := request.thought) and thought.limit:
            self._thought_has_ended[slot].fill_(thought.closer in generated[: thought.limit])

    def pick(self, logits: torch.Tensor, slots: Sequence[int]) -> torch.Tensor:
        """The next token of each row, or NO_TOKEN."""
        steps, places = [self._next_steps[slot] for slot in slots], upload_integers(slots, self._device)
        logits = self._penalties.apply(logits, places)
        peaks, tokens = logits.max(dim=-1)
        if any(request.sampling.temperature for request, _ in steps):
            tokens = self._draw(logits, peaks, tokens, steps)
        if any(request.script or (request.thought and request.thought.limit) for request, _ in steps):
            tokens = self._force(tokens, places, steps)
        self.last_token[places] = tokens
        self._penalties.note(tokens, places)
        self._next_steps.update((slot, (request, step + 1)) for slot, (request, step) in zip(slots, steps, strict=True))
        return tokens.masked_fill(~peaks.isfinite(), NO_TOKEN)

    def _draw(self, logits: torch.Tensor, peaks: torch.Tensor, greedy: torch.Tensor, steps: list[Step]) -> torch.Tensor:
        samplings = [request.sampling for request, _ in steps]
        temperatures = upload(torch.tensor([float(own.temperature) for own in samplings]), self._device)
        is_greedy = temperatures == 0
        lottery = Lottery(
            states=upload_integers([random_state(*step) for step in steps], self._device),
            temperatures=temperatures.masked_fill(is_greedy, 1),
            top_p=upload(torch.tensor([float(own.top_p) for own in samplings]), self._device),
            floors=self._kth_highest(logits, [own.top_k if own.top_k < logits.shape[1] else 0 for own in samplings]),
            peaks=peaks.float(),
        )
        return torch.where(is_greedy, greedy, self._kernels.draw(logits, lottery))

    def _kth_highest(self, logits: torch.Tensor, ranks: list[int]) -> torch.Tensor:
        """Minus infinity for a rank of 0."""
        floors = logits.new_full((len(logits), 1), -torch.inf)
        if most := max(ranks):
            by_rank = torch.cat([floors, logits.topk(most).values], dim=1)
            floors = by_rank.gather(1, upload_integers(ranks, self._device)[:, None])
        return floors[:, 0].float()

    def _force(self, tokens: torch.Tensor, places: torch.Tensor, steps: list[Step]) -> torch.Tensor:
        """Follows scripts and shuts thoughts. The host doesn't know yet whether the last token ended one."""
        scripted, shutting, closers = upload_integers([_forced(*step) for step in steps], self._device).T
        has_ended = self._thought_has_ended[places]
        tokens = torch.where((shutting != NO_TOKEN) & ~has_ended, shutting, tokens)
        tokens = torch.where(scripted != NO_TOKEN, scripted, tokens)
        self._thought_has_ended[places] = has_ended | (tokens == closers)
        return tokens


def _forced(request: Request, step: int) -> tuple[int, int, int]:
    """The script's token, the one that shuts the thought, and the one that would end it in time."""
    thought = request.thought
    shutting = thought.shutting_token(step) if thought else None
    return (
        request.script[step] if step < len(request.script) else NO_TOKEN,
        NO_TOKEN if shutting is None else shutting,
        thought.closer if thought and step < thought.limit else NO_TOKEN,
    )
