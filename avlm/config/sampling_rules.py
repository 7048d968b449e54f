"""Refuses settings for sampling and thinking that would have no effect, or leave no answer.

These rules are for keys as people give them. A frozen job has passed them, and is not put through them again.
"""

from collections.abc import Collection, Iterator

from avlm.config.part import DEFAULT_SOURCE
from avlm.config.parts import SamplingSpec
from avlm.config.spec import SETTINGS, AnySpec
from avlm.errors import RefusedError

CLOSING_TOKENS = 3  # the most that shutting a thought takes
_TURN_IT_ON = "Set a temperature above 0 to sample"
_FOLLOWERS = {
    "temperature": {"top_k", "top_p", "seed", "samples"},
    "reasoning": {"reasoning_budget", "reasoning_grace"},
    "reasoning_budget": {"reasoning_grace"},
}


def without_switched_off(spec: AnySpec, varied: Collection[str]) -> AnySpec:
    """A cell that turns sampling or thinking off does without the keys that the sweep gives for the other cells."""
    for switch, followers in _FOLLOWERS.items():
        if switch in varied and not spec.value(switch):
            for key in followers - {*varied}:
                spec = spec.with_value(key, SETTINGS[key].default, DEFAULT_SOURCE)
    return spec


def require_coherent(sampling: SamplingSpec) -> None:
    if problems := [*_sampling_problems(sampling), *_thinking_problems(sampling)]:
        raise RefusedError("\n".join(problems))


def _sampling_problems(sampling: SamplingSpec) -> Iterator[str]:
    # A temperature of 0 is a choice, as when a flag turns a file's sampling off.
    for key in ("top_k", "top_p", "seed") if sampling.temperature is None else ():
        if not sampling.is_set(key):
            continue
        mend = f"{_TURN_IT_ON}, or 0 to stay greedy, or remove {key}"
        if key == "top_k" and sampling.top_k == 1:
            mend = "It means greedy, which is the default, so remove it"
        elif key == "seed":
            mend += ". The draw of rows is seeded by max_inference_samples_seed"
        yield f"{sampling.cite(key)} has no effect, as temperature is not set. {mend}"
    if sampling.samples > 1 and not sampling.temperature:
        cause = "temperature is not set" if sampling.temperature is None else f"of {sampling.cite('temperature')}"
        yield (
            f"{sampling.cite('samples')} would all be the same answer, because {cause}. {_TURN_IT_ON}, or remove "
            "samples. The number of rows is max_inference_samples"
        )


def _thinking_problems(sampling: SamplingSpec) -> Iterator[str]:
    if sampling.reasoning_budget is None:
        if sampling.reasoning_grace:
            yield f"{sampling.cite('reasoning_grace')} has no effect without reasoning_budget; set that, or remove it"
        return
    longest = sampling.reasoning_budget + sampling.reasoning_grace + CLOSING_TOKENS
    if longest >= sampling.max_new_tokens:
        grace = f" with {sampling.cite('reasoning_grace')}" if sampling.reasoning_grace else ""
        yield (
            f"{sampling.cite('reasoning_budget')}{grace} leaves no room for an answer within "
            f"{sampling.cite('max_new_tokens')}: the thought and its closing may take {longest} tokens. "
            "Raise max_new_tokens past that by an answer's length, or lower the budget"
        )
