"""Every setting, with its type and default, in the part of a spec that it belongs to."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, JsonValue, PositiveInt, field_validator

from avlm.config.columns import spell_columns
from avlm.config.part import Part, fixed, free, rounding
from avlm.config.presets import PRESETS, Preset
from avlm.config.processor_kwargs import parse_processor_kwargs

DEFAULT_OUTPUT_DIR = "avlm/inference/outputs"
MAX_SAMPLES, MAX_SEED, MAX_TOP_K = 1024, 2**32 - 1, 2**31 - 1
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-5, 100  # logits are divided by it, and must stay finite in float32
Text = Annotated[str, Field(min_length=1)]
AnswerFormat = Literal["auto", "letter", "text", "index_from_0", "index_from_1"]


class Weights(Part):
    """The checkpoint and its adapter. A resume compares their files by content, so they may move."""

    model_name: Text = fixed("nemotron_omni_hf", "The loader: also nemotron_omni_mbridge, qwen_vl, hf_vlm, a plug-in")
    model_path: Text = free(..., "A hub id, an HF folder, a training step's folder, or a checkpoints root")
    adapter_path: str | None = free(None, "A LoRA adapter; none removes the YAML's")
    shown_like: str | None = free(None, "Without an adapter, show the model its clips as this adapter is shown them")
    hf_model_path: str | None = free(None, "Supplies the config, tokenizer and processor that a checkpoint lacks")
    allow_adapter_on_sft: bool = free(False, "Permit an adapter on an SFT checkpoint")
    trust_remote_code: bool = fixed(False, "With engine plain, run the model code of hf_model_path")
    vision_projector_activation: Literal["relu2", "relu"] = fixed("relu2", "Stock Megatron-Bridge 0.5 trains with relu")
    audio_scale_input: bool | None = fixed(None, "The audio tower's scale_input. Unset, it is as the model was trained")
    is_fsdp: bool | None = free(None, "Whether a Megatron checkpoint is fsdp_dtensor. It is detected")


class Data(Part):
    """The rows to answer. A resume compares the file and the selection by content."""

    data_path: Path = free(..., "The file of questions: JSONL, JSON, CSV, TSV, xlsx, parquet or text")
    video_root: Path = fixed(..., "Where relative clip paths start. Unset, it is the data file's folder")
    max_inference_samples: int | None = free(None, "Answer only this many rows")
    max_inference_samples_seed: int = free(-1, "Draw those rows with this seed; negative takes the first")
    text_only: bool = fixed(False, "Ask every row as text alone, without its clip")
    trim: bool | None = fixed(None, "Show a row only its start_time to end_time. Unset, flat rows are trimmed")
    columns: str | None = fixed(None, "What the file calls a flat row's columns, as in video=Clip,question=Text")
    answer_format: AnswerFormat = fixed("auto", "How a flat row's answer names its option")

    @field_validator("columns", mode="before")
    @classmethod
    def _in_one_spelling(cls, columns: object) -> str | None:
        return None if columns is None else spell_columns(columns) or None


class View(Part):
    """What the model is shown of a clip and its question."""

    video_fps: float = fixed(2.0, "Frames sampled a second. Training's beats the default", ge=0)
    max_video_frames: int = fixed(128, "Cap on a clip's frames; 0 is none. Training's beats the default")
    video_pruning_rate: float = fixed(0.0, "The share of a clip's video tokens that is dropped", ge=0, lt=1)
    resize: bool = fixed(False, "Squash frames to 512 x 512. Training's beats the default")
    include_video: bool = fixed(True, "Give the model the pictures; false is the blind baseline")
    include_audio: bool = fixed(True, "Give the model the sound track")
    audio_sampling_rate: PositiveInt = fixed(16000, "The rate that the audio encoder takes")
    include_video_metadata: bool = fixed(True, "Label each frame with its time")
    single_line: bool = fixed(False, "No newlines between video, audio and question")
    reasoning: bool = fixed(False, "Let the model think first")
    processor_kwargs: dict[str, JsonValue] | None = fixed(None, "For the processor, as in {max_pixels: 200704}")
    preprocessing: Literal["training", "legacy"] = fixed("training", "legacy repeats the earlier tool")
    video_decoder: Literal["pyav", "decord"] = fixed("pyav", "decord is the decoder that training uses")

    @property
    def preset(self) -> Preset:
        return PRESETS[self.preprocessing]

    @field_validator("processor_kwargs", mode="before")
    @classmethod
    def _as_a_typed_mapping(cls, given: object) -> dict[str, JsonValue] | None:
        return parse_processor_kwargs(given)


class SamplingSpec(Part):
    """How tokens are chosen. Only the penalties default to the checkpoint's."""

    max_new_tokens: PositiveInt = fixed(256, "The longest answer, thinking included")
    repetition_penalty: float | None = fixed(None, "As in transformers. Unset, it is the checkpoint's", gt=0)
    no_repeat_ngram_size: int | None = fixed(None, "As in transformers. Unset, it is the checkpoint's", ge=0)
    temperature: float | None = fixed(None, "Above 0, tokens are sampled. Unset or 0 is greedy")
    top_k: PositiveInt | None = fixed(None, "Sample from this many of the likeliest tokens", le=MAX_TOP_K)
    top_p: float | None = fixed(None, "Sample from the likeliest tokens that hold this share")
    seed: int = fixed(0, "With the row, the sample and the step, it decides each random number", ge=0, le=MAX_SEED)
    samples: PositiveInt = fixed(1, f"Answers to sample for each row, up to {MAX_SAMPLES:,}", le=MAX_SAMPLES)
    reasoning_budget: int | None = fixed(None, "Tokens of thought: the model is told, and then made to answer")
    reasoning_grace: int = fixed(0, "Tokens that a thought may run past its budget before it is shut", ge=0)
    choice_probs: bool = fixed(False, "Record each option's probability, for multiple-choice rows")

    @field_validator("temperature")
    @classmethod
    def _greedy_or_safe_to_divide_by(cls, temperature: float | None) -> float | None:
        if temperature and not MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE:
            raise ValueError(f"should be 0, which is greedy, or from {MIN_TEMPERATURE:.5f} to {MAX_TEMPERATURE}")
        return temperature

    @field_validator("top_p")
    @classmethod
    def _a_share(cls, top_p: float | None) -> float | None:
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError("should be a share above 0 and at most 1, such as 0.95; none turns it off")
        return top_p

    @field_validator("reasoning_budget")
    @classmethod
    def _some_thought(cls, budget: int | None) -> int | None:
        if budget is not None and budget < 1:
            raise ValueError("should be at least 1; none is no budget, and reasoning: false is no thought")
        return budget


class Execution(Part):
    """The engine and the hardware. A resume compares the dtype that the ranks chose."""

    engine: Literal["fast", "plain", "megatron"] = fixed("fast", "plain makes one stock generate call a row")
    device: str = free("auto", "auto, cpu, cuda, or cuda:N to put every rank on that GPU")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = free("auto", "auto is bfloat16 on a GPU, else float32")
    reproducible: bool = fixed(False, "A clip's answers depend on no other clip. Slower")
    ranks: PositiveInt | None = free(None, "Ranks on this machine. Unset, it is one for each visible GPU")
    max_restarts: int = free(8, "How often the ranks start again after a crash", ge=0)
    batch_size: PositiveInt | None = rounding(None, "Rows that a replica answers at once. Unset, free memory decides")
    decode_workers: PositiveInt | None = free(None, "Decoding processes a replica. Unset, cores and memory decide")
    gpu_decoding: bool = free(True, "The GPU's video decoders help when the decoding processes fall behind")
    decode_timeout_seconds: float = free(300, "A clip that takes longer to decode fails", gt=0, le=86400)
    fsdp_sharding_strategy: Literal["no_shard", "optim_grads_params"] = rounding(
        "no_shard", "optim_grads_params makes each node one replica"
    )
    tensor_model_parallel_size: PositiveInt = rounding(1, "Ranks that share the heads and the shared experts")
    expert_model_parallel_size: PositiveInt = rounding(1, "Ranks that share the routed experts, by number")
    expert_tensor_parallel_size: PositiveInt = rounding(1, "Ranks that share the routed experts, by width")

    def rows_at_once(self, if_reproducible: int) -> int | None:
        """None lets free memory decide, which would change the rows that share a pass, and so their rounding."""
        return self.batch_size or (if_reproducible if self.reproducible else None)

    def dtype_on(self, is_gpu: bool) -> str:
        automatic = "bfloat16" if is_gpu else "float32"
        return automatic if self.dtype == "auto" else self.dtype

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        kind, colon, number = device.partition(":")
        if device not in ("auto", "cpu", "cuda") and not (kind == "cuda" and colon and number.isdecimal()):
            raise ValueError("should be auto, cpu, cuda or cuda:N")
        return device


class Output(Part):
    """The run folder."""

    base_output_dir: Path = free(..., f"Where run folders go. Unset, it is {DEFAULT_OUTPUT_DIR}")
    inference_name: Text = free("infer", "The run folder's name")
    resume: bool = free(False, "Go on with the run of this name")

    @field_validator("inference_name")
    @classmethod
    def _stays_inside_the_output_folder(cls, name: str) -> str:
        if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts or "\0" in name:
            raise ValueError("should name a folder inside base_output_dir")
        if any(len(os.fsencode(part)) > 255 for part in Path(name).parts):
            raise ValueError("a folder's name may have at most 255 bytes")
        return name
