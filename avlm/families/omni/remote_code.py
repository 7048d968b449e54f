"""Nemotron Omni on the model and processor code of `hf_model_path`, for the plain engine."""

import copy
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from PIL import Image
from transformers.video_utils import VideoMetadata

from avlm.config.spec import ModelSpec
from avlm.data.rows import Row
from avlm.errors import RefusedError, RowError
from avlm.families.adaptable import Adaptable
from avlm.families.adapter_settings import processor_for
from avlm.families.loaded import LoadedModel, Placement, on_plain_engine
from avlm.families.omni import names, placeholders
from avlm.families.omni.audio_scale import audio_details, choose_audio_scale
from avlm.families.omni.conv_biases import CONV_BIASES, may_have_biases, stores_biases
from avlm.families.omni.prompts import require_image_embedder
from avlm.families.omni.setup import VideoSettings, audio_towers, read_video_settings, scale_audio_input
from avlm.families.pretrained import load_pretrained, remote_class
from avlm.families.prompter import Prompt, Prompter, as_shown
from avlm.families.sources import ModelSources
from avlm.families.thinking import opens_thought
from avlm.media.clip import Clip

_HARMLESS = re.compile(f"{names.UNUSED.pattern}|{names.OPTIONAL.pattern}")


def load(spec: ModelSpec, sources: ModelSources, placement: Placement) -> LoadedModel:
    read_video_settings(sources)  # it may refuse, so before the long read
    config_class = remote_class(sources, "AutoConfig")
    model_class = remote_class(sources, "AutoModelForCausalLM", "AutoModel")
    if config_class is None or model_class is None:
        raise RefusedError(f"{spec.cite('trust_remote_code')}, but there is no model code; set hf_model_path to it")
    config = config_class.from_pretrained(sources.config_folder)
    config.video_pruning_rate = 0.0
    harmless = _HARMLESS
    sound: Any = getattr(config, "sound_config", None) or getattr(config, "audio_config", None)
    if may_have_biases(sources) and stores_biases(sources.checkpoint):
        sound.convolution_bias = True
    elif not getattr(sound, "convolution_bias", False):
        harmless = re.compile(f"{_HARMLESS.pattern}|{CONV_BIASES.pattern}")
    model = load_pretrained(model_class, config, spec, sources, placement, harmless)
    adaptable = Adaptable(model, replace(placement, changes_adapter=False), _renamer(model))
    code = sources.fallback or sources.checkpoint.folder
    processor = transformers.AutoProcessor.from_pretrained(code, trust_remote_code=True)
    processor.chat_template = sources.chat_template() or processor.chat_template or processor.tokenizer.chat_template
    scales_as_built = {tower: tower.input_scale for tower in audio_towers(model)}

    def variant(spec: ModelSpec, sources: ModelSources) -> LoadedModel:
        video, scales_audio = read_video_settings(sources), _scales_audio(spec, sources, model)
        run = adaptable.for_run(sources)

        def apply() -> None:
            run.apply()
            for tower, scale in scales_as_built.items():
                tower.input_scale = scale
            if scales_audio is not None:
                scale_audio_input(model, scales_audio)

        details = video.details | audio_details(spec, sources) | run.details | {"model code": str(code)}
        prompter = _RemotePrompter(spec, run.model, _with_video_settings(processor_for(processor, sources), video))
        return replace(on_plain_engine(model, prompter, details), variant=variant, apply=apply)

    first = variant(spec, sources)
    first.apply()
    return first


def _with_video_settings(processor: Any, video: VideoSettings) -> Any:
    processor.video_temporal_patch_dim = video.temporal_size
    for name in ("image_processor", "video_processor"):
        if part := copy.copy(getattr(processor, name, None)):
            part.video_target_num_patches = video.patches
            setattr(processor, name, part)
    return processor


def _scales_audio(spec: ModelSpec, sources: ModelSources, model: Any) -> bool | None:
    """None leaves the tower as the remote code built it."""
    scale = choose_audio_scale(spec, sources)
    if scale.is_on and not audio_towers(model):
        raise RefusedError(
            f"audio_scale_input is true (from {scale.source}), but the remote code's audio tower is not transformers' "
            "ParakeetEncoder, so it can't be set. Unset trust_remote_code, or set audio_scale_input: false"
        )
    return scale.is_on or spec.weights.audio_scale_input


def _renamer(model: Any) -> Callable[[str], list[str]]:
    """Matches an adapter's names with the model's through transformers' spelling of both."""
    own = {tuple(names.model_names(name)): name for name in model.state_dict()}

    def rename(name: str) -> list[str]:
        parts = names.model_names(name)
        return [own[tuple(parts)]] if tuple(parts) in own else parts

    return rename


class _RemotePrompter(Prompter):
    """A prompter that calls the processor for every row, since nothing is known of what its code does."""

    def __init__(self, spec: ModelSpec, model: Any, processor: Any) -> None:
        super().__init__(spec, model, processor)
        self.sampling_rate = spec.view.audio_sampling_rate if spec.view.include_audio else None
        # The processor also returns counts for its own use, which `generate` would refuse.
        methods = (model.generate, model.forward)
        self.model_arguments = {name for method in methods for name in inspect.signature(method).parameters}
        self._config = model.config

    def for_clips(self, *clips: Clip) -> "_RemoteClip":
        if len(shown := self.shown(clips)) > 1:
            kinds = ", ".join(clip.kind for clip in shown)
            raise RowError(
                f"the row has several media ({kinds}), and remote code is given one; unset trust_remote_code"
            )
        require_image_embedder(self._config, shown)
        return _RemoteClip(self, clips)


class _RemoteClip:
    def __init__(self, prompter: _RemotePrompter, clips: Sequence[Clip]) -> None:
        self._prompter, self._clips, self._shown = prompter, clips, prompter.shown(clips)
        self.media: dict[str, torch.Tensor] = {}
        self._inputs: dict[str, Any] = {}
        for clip in self._shown:
            if clip.kind == "image":
                self._inputs["images"] = [Image.fromarray(clip.frames[0])]
            elif len(clip.frames):
                metadata = VideoMetadata(**prompter.video_metadata(clip))
                self._inputs = {"videos": [list(clip.frames)], "videos_kwargs": {"video_metadata": [metadata]}}
            if clip.sound is not None:
                self._inputs["audio"] = [clip.sound]

    def prompt(self, row: Row) -> Prompt:
        prompter, processor, row = self._prompter, self._prompter.processor, as_shown(row, self._clips)
        for token in prompter.control_tokens:
            if any(token in turn.content() for turn in row.turns):
                raise RowError(f"the text holds {token}, which remote code would not treat as text")
        single_line = prompter.spec.view.single_line
        texts = [placeholders.of_clip(clip, processor, single_line) for clip in self._shown]
        shown = placeholders.in_row(row, self._shown, texts, single_line)
        text = prompter.tokenizer.apply_chat_template(
            prompter.as_asked(row).messages(*shown),
            chat_template=processor.chat_template,
            tokenize=False,
            add_generation_prompt=True,
            **prompter.template_options,
        )
        inputs = dict(processor(text=[text], **self._inputs, return_tensors="pt"))
        tokens = inputs.pop("input_ids")[0].numpy()
        self.media = {name: inputs[name] for name in inputs.keys() & prompter.model_arguments - {"attention_mask"}}
        if self._shown and not self.media:
            raise RowError(f"the remote code made nothing of the row's {self._shown[0].kind}; unset trust_remote_code")
        thinks = opens_thought(text)
        return Prompt(prompter.request(row, tokens, len(tokens), opens_thought=thinks), row.messages(*shown), thinks)
