"""Loads and exports any video model of transformers, or takes one from a third party's loader."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from avlm.config.spec import ModelSpec
from avlm.engine.forked import ForkedEngine, why_forking_is_inexact
from avlm.errors import RefusedError
from avlm.families.adaptable import Adaptable
from avlm.families.adapter_settings import processor_for
from avlm.families.loaded import LoadedModel, Placement, bytes_of, on_plain_engine, runs_plain
from avlm.families.pretrained import load_pretrained, off_the_files, remote_class, use_own_code_cache
from avlm.families.sources import ModelSources
from avlm.families.stock import import_plug_in
from avlm.families.stock.processor_kwargs import require_followed
from avlm.families.stock.prompts import VlmPrompter

REPRODUCIBLE_ROWS = 8


def load(spec: ModelSpec, sources: ModelSources, placement: Placement) -> LoadedModel:
    if sources.reader == "plug-in":
        return load_plug_in(import_plug_in(spec), spec, sources, placement)
    return assemble(spec, sources, placement, *read_model(spec, sources, placement))


def read_model(spec: ModelSpec, sources: ModelSources, placement: Placement) -> tuple[Any, Any]:
    """The base's model and its processor."""
    model_class, config, processor = _read_setup(spec, sources, spec.weights.trust_remote_code)
    require_followed(spec, processor)  # the prompter would too, but only once the weights are read
    return load_pretrained(model_class, config, spec, sources, placement), processor


def _read_setup(spec: ModelSpec, sources: ModelSources, trust: bool) -> tuple[Any, Any, Any]:
    """The model's class, its config and its processor. `trust` permits remote code."""
    config_class = (trust and remote_class(sources, "AutoConfig")) or transformers.AutoConfig
    model_class = trust and remote_class(sources, "AutoModelForImageTextToText", "AutoModelForCausalLM", "AutoModel")
    try:
        config = config_class.from_pretrained(sources.config_folder, trust_remote_code=trust)
        if not model_class and type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise ValueError(f"{config.model_type} is not one of its video-language models")
        processor = transformers.AutoProcessor.from_pretrained(sources.processor_folder, trust_remote_code=trust)
    except (OSError, ValueError, ImportError) as error:
        raise RefusedError(f"transformers can't load {spec.cite('model_path')}: {error}") from None
    return model_class or transformers.AutoModelForImageTextToText, config, processor


def load_plug_in(
    plug_in: Callable[..., tuple[Any, Any]], spec: ModelSpec, sources: ModelSources, placement: Placement
) -> LoadedModel:
    use_own_code_cache()
    model, processor = plug_in(sources.checkpoint.folder, device=placement.device, dtype=placement.dtype)
    return assemble(spec, sources, placement, off_the_files(model.to(placement.device)).eval(), processor)


def assemble(
    spec: ModelSpec,
    sources: ModelSources,
    placement: Placement,
    model: Any,
    processor: Any,
    prompter_class: type[VlmPrompter] = VlmPrompter,
) -> LoadedModel:
    """The first run's model, from the base's model and processor as they were loaded."""
    adaptable = Adaptable(model, placement)
    loaded_for_plain: bool | None = None

    def variant(spec: ModelSpec, sources: ModelSources) -> LoadedModel:
        nonlocal loaded_for_plain
        own_processor, run = processor_for(processor, sources), adaptable.for_run(sources)
        prompter = prompter_class(spec, run.model, own_processor, sources.extras.template)
        plain = runs_plain(spec, run.model, why_forking_is_inexact(model, prompter.gives_positions))
        if loaded_for_plain not in (None, plain):  # a plug-in's generation config may be in no file
            raise RefusedError("this run's generation config needs another engine than the others'; run it alone")
        if loaded_for_plain := plain:
            loaded = on_plain_engine(model, prompter, run.details)
        else:
            start = partial(ForkedEngine, model, spec.execution.rows_at_once(REPRODUCIBLE_ROWS))
            loaded = LoadedModel(prompter, start, run.details, weight_bytes=bytes_of(model))
        return replace(loaded, variant=variant, apply=run.apply)

    first = variant(spec, sources)
    first.apply()
    return first


def write(spec: ModelSpec, sources: ModelSources, dtype: torch.dtype | None, folder: Path) -> dict[str, str]:
    """An export, as transformers saves it."""
    model_class, config, processor = _read_setup(spec, sources, trust=False)
    processor = processor_for(processor, sources)
    placement = Placement(torch.device("cpu"), dtype or config.dtype or torch.float32, changes_adapter=False)
    model = load_pretrained(model_class, config, spec, sources, placement)
    details = {"dtype": placement.dtype_name}
    if sources.adapter:
        run = Adaptable(model, placement).for_run(sources)
        run.apply()
        details |= run.details
        head = model.get_output_embeddings()
        if head is not None and head.weight is not model.get_input_embeddings().weight:
            # Or a loader may tie them again, and lose what the adapter did to one of them.
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return details
