"""Nemotron Omni as each run on one base needs it, described without any weight's values."""

import copy
from typing import Any, NamedTuple

import torch

from avlm.checkpoints.weight_map import WeightMap
from avlm.config.spec import ModelSpec
from avlm.families.omni import names, setup
from avlm.families.omni.audio_scale import choose_audio_scale
from avlm.families.omni.conv_biases import may_have_biases, stores_biases
from avlm.families.omni.model import empty_model
from avlm.families.omni.weights import BaseWeights, match_base
from avlm.families.sources import ModelSources


class Description(NamedTuple):
    """One run's model and processor."""

    twin: Any  # the whole model on the meta device, with the run's config and generation config
    weights: WeightMap  # of the twin
    processor: Any
    video: setup.VideoSettings

    @property
    def has_conv_biases(self) -> bool:
        return _has_conv_biases(self.twin.config)


class Blueprint:
    """What takes seconds to learn of a base, learnt once: its tokenizer, its modules, and where its tensors lie."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._tokenizer: Any = None
        self._stores_biases: bool | None = None
        # By whether the audio tower has convolution biases, the only tensors that depend on the run.
        self._twins: dict[bool, tuple[Any, WeightMap]] = {}
        self._bases: dict[bool, BaseWeights] = {}

    def describe(self, spec: ModelSpec, sources: ModelSources) -> Description:
        video, config = setup.read_video_settings(sources), self._config_for(spec, sources)
        if self._tokenizer is None:
            self._tokenizer = setup.load_tokenizer(sources, config)
        processor = setup.build_processor(sources, config, video, self._tokenizer)
        if (kind := _has_conv_biases(config)) not in self._twins:
            model = empty_model(config, video.temporal_size, self._dtype)
            self._twins[kind] = model, WeightMap(model, names.model_names)
        model, weights = self._twins[kind]
        twin = copy.copy(model)
        twin.config = copy.deepcopy(model.config)
        if config.audio_config:
            twin.config.audio_config.scale_input = config.audio_config.scale_input
        twin.generation_config = setup.build_generation_config(sources, config, processor.tokenizer)
        return Description(twin, weights, processor, video)

    def base(self, sources: ModelSources, run: Description) -> BaseWeights:
        if run.has_conv_biases not in self._bases:
            self._bases[run.has_conv_biases] = match_base(sources.checkpoint, run.twin.config, run.weights)
        return self._bases[run.has_conv_biases]

    def _config_for(self, spec: ModelSpec, sources: ModelSources) -> Any:
        """The checkpoint's config, with the audio tower that the run is to have."""
        config = setup.build_config(sources.config_folder)
        if audio := config.audio_config:
            audio.scale_input = choose_audio_scale(spec, sources).is_on
            if not audio.convolution_bias and may_have_biases(sources):
                if self._stores_biases is None:
                    self._stores_biases = stores_biases(sources.checkpoint)
                audio.convolution_bias = self._stores_biases
        return config


def _has_conv_biases(config: Any) -> bool:
    return bool(config.audio_config and config.audio_config.convolution_bias)
