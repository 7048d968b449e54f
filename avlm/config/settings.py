"""Every setting of a run, with its type and default."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

DEFAULT_SOURCE = "default"
OMNI_LOADERS = ("nemotron_omni_hf", "nemotron_omni_mbridge")
Text = Annotated[str, Field(min_length=1)]


def spell_value(value: object) -> str:
    """A setting's value as it is shown to users."""
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    # The checkpoint
    model_name: Text = "nemotron_omni_hf"
    model_path: Text
    adapter_path: str | None = None
    hf_model_path: str | None = None
    allow_adapter_on_sft: bool = False
    trust_remote_code: bool = False
    vision_projector_activation: Literal["relu2", "relu"] = "relu2"  # stock Megatron-Bridge 0.5 trains with relu

    # Data in, predictions out
    data_path: Path
    video_root: Path
    max_inference_samples: int | None = None
    max_inference_samples_seed: int = -1
    base_output_dir: Path
    inference_name: Text = "infer"
    resume: bool = False

    # What the model is shown
    video_fps: float = Field(2.0, ge=0)
    max_video_frames: int = 128
    resize: bool = False
    include_audio: bool = True
    audio_sampling_rate: PositiveInt = 16000
    include_video_metadata: bool = True
    single_line: bool = False
    reasoning: bool = False
    preprocessing: Literal["training", "legacy"] = "training"
    video_decoder: Literal["pyav", "decord"] = "pyav"

    # Decoding
    max_new_tokens: PositiveInt = 256
    repetition_penalty: float | None = Field(None, gt=0)
    no_repeat_ngram_size: int | None = Field(None, ge=0)

    # How it runs
    engine: Literal["fast", "plain", "megatron"] = "fast"
    device: str = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    reproducible: bool = False
    ranks: PositiveInt | None = None
    max_restarts: int = Field(8, ge=0)
    batch_size: PositiveInt | None = None
    decode_workers: PositiveInt | None = None
    decode_timeout_seconds: float = Field(300, gt=0, le=86400)

    # Megatron-Bridge's keys
    is_fsdp: bool | None = None
    fsdp_sharding_strategy: Literal["no_shard", "optim_grads_params"] = "no_shard"
    tensor_model_parallel_size: PositiveInt = 1
    expert_model_parallel_size: PositiveInt = 1
    expert_tensor_parallel_size: PositiveInt = 1

    sources: dict[str, str] = Field(default_factory=dict, exclude=True)

    @field_validator("*", mode="before")
    @classmethod
    def _paths_are_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @field_validator("dtype", mode="before")
    @classmethod
    def _short_dtype_names(cls, value: Any) -> Any:
        return {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(str(value), value)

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
        return json.dumps(self.model_dump(mode="json") | {"sources": self.sources}, indent=2)

    def source(self, key: str) -> str:
        return self.sources.get(key, DEFAULT_SOURCE)

    def is_set(self, key: str) -> bool:
        return self.source(key) != DEFAULT_SOURCE

    def cite(self, key: str) -> str:
        """A setting as messages name it."""
        return f"{key} {getattr(self, key)} (from {self.source(key)})"


KEYS = tuple(key for key in Settings.model_fields if key != "sources")

# A resumed run must agree on these. Data and weights are compared by content instead, so they may move.
ANSWER_KEYS = (
    "model_name", "trust_remote_code", "video_root", "video_fps", "max_video_frames", "resize", "include_audio",
    "audio_sampling_rate", "include_video_metadata", "single_line", "reasoning", "preprocessing", "video_decoder",
    "max_new_tokens", "repetition_penalty", "no_repeat_ngram_size", "engine", "reproducible",
    "vision_projector_activation",
)  # fmt: skip
# With `reproducible` it must agree on these too, since they move the rounding.
ROUNDING_KEYS = (
    "batch_size", "fsdp_sharding_strategy", "tensor_model_parallel_size", "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)  # fmt: skip
