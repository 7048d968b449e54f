"""Every setting of a run, with its type and default."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationInfo, field_validator
from pydantic_core import to_json

from avlm.console import RunWarning, warn
from avlm.errors import RefusedError

DEFAULT_SOURCE = "default"
DEFAULT_OUTPUT_DIR = "avlm/inference/outputs"
RUN_INFO = "run_info.json"  # in the run folder
OMNI_LOADERS = ("nemotron_omni_hf", "nemotron_omni_mbridge")
Text = Annotated[str, Field(min_length=1)]
_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


def spell_value(value: object) -> str:
    """A setting's value as it is shown to users."""
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _key(default: Any, meaning: str, **bounds: Any) -> Any:
    return Field(default, description=meaning, **bounds)


def choices_of(key: str) -> tuple[str, ...]:
    """The words that a key takes, if it takes only those."""
    kind = Settings.model_fields[key].annotation
    return get_args(kind) if get_origin(kind) is Literal else ()


class Settings(BaseModel):
    """A run's keys, typed, each with its source."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    # The checkpoint
    model_name: Text = _key("nemotron_omni_hf", "The loader: also nemotron_omni_mbridge, hf_vlm, or a plug-in")
    model_path: Text = _key(..., "A hub id, an HF folder, a training step's folder, or a checkpoints root")
    adapter_path: str | None = _key(None, "A LoRA adapter; none removes the YAML's")
    hf_model_path: str | None = _key(None, "Supplies the config, tokenizer and processor that a checkpoint lacks")
    allow_adapter_on_sft: bool = _key(False, "Permit an adapter on an SFT checkpoint")
    trust_remote_code: bool = _key(False, "With engine plain, run the model code of hf_model_path")
    vision_projector_activation: Literal["relu2", "relu"] = _key("relu2", "Stock Megatron-Bridge 0.5 trains with relu")
    audio_scale_input: bool | None = _key(None, "The audio tower's scale_input. Unset, it is as the model was trained")

    # Data in, predictions out
    data_path: Path = _key(..., "The JSONL file of questions")
    video_root: Path = _key(..., "Where relative clip paths start. Unset, it is the data file's folder")
    max_inference_samples: int | None = _key(None, "Answer only this many rows")
    max_inference_samples_seed: int = _key(-1, "Draw those rows with this seed; negative takes the first")
    base_output_dir: Path = _key(..., f"Where run folders go. Unset, it is {DEFAULT_OUTPUT_DIR}")
    inference_name: Text = _key("infer", "The run folder's name")
    resume: bool = _key(False, "Go on with the run of this name")

    # What the model is shown
    video_fps: float = _key(2.0, "Frames sampled a second. Training's beats the default", ge=0)
    max_video_frames: int = _key(128, "Cap on a clip's frames; 0 is none. Training's beats the default")
    resize: bool = _key(False, "Squash frames to 512 x 512. Training's beats the default")
    text_only: bool = _key(False, "Ask every row as text alone, without its clip")
    include_audio: bool = _key(True, "Give the model the sound track")
    audio_sampling_rate: PositiveInt = _key(16000, "The rate that the audio encoder takes")
    include_video_metadata: bool = _key(True, "Label each frame with its time")
    single_line: bool = _key(False, "No newlines between video, audio and question")
    reasoning: bool = _key(False, "Let the model think first")
    preprocessing: Literal["training", "legacy"] = _key("training", "legacy repeats the earlier tool")
    video_decoder: Literal["pyav", "decord"] = _key("pyav", "decord is the decoder that training uses")

    # Decoding
    max_new_tokens: PositiveInt = _key(256, "The longest answer, thinking included")
    repetition_penalty: float | None = _key(None, "As in transformers. Unset, it is the checkpoint's", gt=0)
    no_repeat_ngram_size: int | None = _key(None, "As in transformers. Unset, it is the checkpoint's", ge=0)

    # How it runs
    engine: Literal["fast", "plain", "megatron"] = _key("fast", "plain makes one stock generate call a row")
    device: str = _key("auto", "auto, cpu, cuda, or cuda:N to put every rank on that GPU")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _key("auto", "auto is bfloat16 on a GPU, else float32")
    reproducible: bool = _key(False, "A clip's answers depend on no other clip. Slower")
    ranks: PositiveInt | None = _key(None, "Ranks on this machine. Unset, it is one for each visible GPU")
    max_restarts: int = _key(8, "How often the ranks start again after a crash", ge=0)
    batch_size: PositiveInt | None = _key(None, "Rows that a replica answers at once. Unset, free memory decides")
    decode_workers: PositiveInt | None = _key(None, "Decoding processes a replica. Unset, cores and memory decide")
    decode_timeout_seconds: float = _key(300, "A clip that takes longer to decode fails", gt=0, le=86400)

    # Megatron-Bridge's keys
    is_fsdp: bool | None = _key(None, "Whether a Megatron checkpoint is fsdp_dtensor. It is detected")
    fsdp_sharding_strategy: Literal["no_shard", "optim_grads_params"] = _key(
        "no_shard", "optim_grads_params makes each node one replica"
    )
    tensor_model_parallel_size: PositiveInt = _key(1, "Ranks that share the heads and the shared experts")
    expert_model_parallel_size: PositiveInt = _key(1, "Ranks that share the routed experts, by number")
    expert_tensor_parallel_size: PositiveInt = _key(1, "Ranks that share the routed experts, by width")

    # No keys. They go with the settings to the processes that run them.
    sources: dict[str, str] = Field(default_factory=dict, exclude=True)
    warnings: list[RunWarning] = Field(default_factory=list, exclude=True)  # given while the keys were read
    continues_format_1: bool = Field(False, exclude=True)  # the run was begun in a folder of that format

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_type_it(cls, value: Any, info: ValidationInfo) -> Any:
        key = str(info.field_name)
        if isinstance(value, str) and (choices_of(key) or key == "device"):
            word = value.strip().lower()
            return _DTYPE_NAMES.get(word.removeprefix("torch."), word.removeprefix("torch."))
        return str(value) if isinstance(value, Path) else value

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        kind, colon, number = device.partition(":")
        if device not in ("auto", "cpu", "cuda") and not (kind == "cuda" and colon and number.isdecimal()):
            raise ValueError("should be auto, cpu, cuda or cuda:N")
        return device

    @field_validator("inference_name")
    @classmethod
    def _stays_inside_the_output_folder(cls, name: str) -> str:
        if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts or "\0" in name:
            raise ValueError("should name a folder inside base_output_dir")
        if any(len(os.fsencode(part)) > 255 for part in Path(name).parts):
            raise ValueError("a folder's name may have at most 255 bytes")
        return name

    @property
    def run_dir(self) -> Path:
        return self.base_output_dir / self.inference_name

    def freeze(self) -> str:
        """As JSON that `model_validate_json` reads back, sources included."""
        return to_json(dict(self), indent=2).decode()

    def with_value(self, key: str, value: object, source: str) -> "Settings":
        """A copy with one more setting, which must be valid already."""
        return self.model_copy(update={key: value, "sources": self.sources | {key: source}})

    def refuse_new_run(self, problem: str) -> None:
        """Refuses what format 1 allowed. A run that was begun then may finish, with the problem as a warning."""
        if not self.continues_format_1:
            raise RefusedError(problem)
        warn(f"this run goes on as it began, though a new one would be refused: {problem}", affects_scores=True)

    def source(self, key: str) -> str:
        return self.sources.get(key, DEFAULT_SOURCE)

    def is_set(self, key: str) -> bool:
        return self.source(key) != DEFAULT_SOURCE

    def cite(self, key: str) -> str:
        """A setting as messages name it."""
        return f"{key} {getattr(self, key)} (from {self.source(key)})"


KEYS = tuple(key for key, field in Settings.model_fields.items() if not field.exclude)

# A resumed run must agree on these. Data and weights are compared by content instead, so they may move.
ANSWER_KEYS = (
    "model_name", "trust_remote_code", "video_root", "video_fps", "max_video_frames", "resize", "include_audio",
    "audio_sampling_rate", "include_video_metadata", "single_line", "reasoning", "preprocessing", "video_decoder",
    "max_new_tokens", "repetition_penalty", "no_repeat_ngram_size", "engine", "reproducible",
    "vision_projector_activation", "audio_scale_input", "text_only",
)  # fmt: skip
# With `reproducible` it must agree on these too, since they move the rounding.
ROUNDING_KEYS = (
    "batch_size", "fsdp_sharding_strategy", "tensor_model_parallel_size", "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)  # fmt: skip
