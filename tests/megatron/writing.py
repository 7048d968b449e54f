"""Has Bridge write what the fixtures lack. These run in a process that has Bridge."""

import json
import shutil
import string
import zlib
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from megatron.bridge.models.model_provider import _ddp_wrap
from megatron.bridge.models.nemotron_omni.nemotron_omni_bridge import NemotronOmniBridge
from megatron.bridge.peft.utils import create_peft
from megatron.bridge.training import model_load_save
from megatron.bridge.training.config import ConfigContainer
from megatron.bridge.utils.yaml_utils import dump_dataclass_to_yaml
from megatron.core import dist_checkpointing
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.inference.utils import InferenceMode
from megatron.core.parallel_state import get_expert_tensor_parallel_rank, get_tensor_model_parallel_rank
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import unwrap_model
from transformers import PreTrainedConfig

from avlm.checkpoints.megatron.index import read_iteration
from avlm.families.omni.bridge import adjustments
from avlm.families.omni.bridge.model import build_model
from tests.checkpoints.test_megatron import edit_run_config
from tests.megatron.runs import DEVICE
from tests.support import tiny_omni

OUTPUT_WEIGHTS = ("out_proj.weight", "linear_proj.weight", "linear_fc2.weight")


def _write_run_config(folder, like, **sections):
    sections = {name: ConfigContainer._convert_value_to_dict(section) for name, section in sections.items()}
    dump_dataclass_to_yaml(like.run_config | sections, str(folder / "run_config.yaml"))


def _fill_with_noise(model):
    """Ranks differ in what they split between them, and agree in the rest."""
    for name, parameter in (pair for pair in model.named_parameters() if ".adapter." in pair[0]):
        is_expert, is_magnitude = ".mlp.experts." in name, name.endswith("weight_magnitude")
        rank = (get_expert_tensor_parallel_rank if is_expert else get_tensor_model_parallel_rank)()
        if is_magnitude and model.get_submodule(name.rpartition(".")[0]).input_is_parallel:
            rank = 0
        noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()) + rank))
        parameter.copy_(0.2 * noise + is_magnitude)


def _save_adapter(model, peft, folder, file_format):
    models = [model]
    if file_format == "fsdp_dtensor":
        sharding = DistributedDataParallelConfig(
            use_megatron_fsdp=True, use_distributed_optimizer=True, data_parallel_sharding_strategy="optim_grads_params"
        )
        groups = ProcessGroupCollection.use_mpu_process_groups()
        models = _ddp_wrap(models, False, sharding, False, use_megatron_fsdp=True, pg_collection=groups)
    with patch.object(model_load_save, "ConfigContainer", partial(ConfigContainer, peft=peft)):
        model_load_save.save_megatron_model(models, folder, ckpt_format=file_format)


@torch.no_grad()
def write_adapter(base: Path, folder: Path, file_format, options, split, prompt, steps):
    """Saves an adapter of noise. Returns its greedy logits from Bridge's own forward pass, with no cache."""
    peft = create_peft({"dim": 4, "alpha": 8, **options})
    model = build_model(read_iteration(base), None, split, torch.float32, "relu2")
    peft([model])
    peft.set_params_to_save([model])
    adjustments.mend_adapted_output_layer(model)
    _fill_with_noise(model)
    tokens, logits = list(prompt), []
    with InferenceMode.active():
        for _ in range(steps):
            padded = torch.tensor([tokens + [0] * (-len(tokens) % split.tp)], device=DEVICE)  # as in training
            logits.append(model.eval()(padded, runtime_gather_output=True)[0, len(tokens) - 1].cpu())
            tokens.append(int(logits[-1].argmax()))
    _save_adapter(model, peft, folder, file_format)
    return torch.stack(logits).numpy()


def describe_by_builder(base: Path, hf_folder: Path):
    """Replaces the base's model config by the newer kind, which Bridge 0.8's own import writes."""
    values = json.loads((hf_folder / "config.json").read_text())
    sections = {name: PreTrainedConfig(**values.pop(name)) for name in ("llm_config", "sound_config", "vision_config")}
    hf_config = PreTrainedConfig(**values)
    vars(hf_config).update(sections)
    iteration, config = read_iteration(base), NemotronOmniBridge().hf_config_to_model_config(hf_config)
    config.tensor_model_parallel_size = iteration.section("model")["tensor_model_parallel_size"]
    _write_run_config(base, iteration, model=config)


@torch.no_grad()
def write_random_base(folder: Path, like: Path, sizes):
    """A model of other sizes than `like`. Together, its layers add about as much to an embedding as it holds."""
    folder.mkdir()
    shutil.copy(like / "run_config.yaml", folder)
    edit_run_config(folder, "model", **sizes)
    overrides = adjustments.config_overrides(read_iteration(like), torch.bfloat16)
    models = adjustments.build_without_weights(SimpleNamespace(folder=folder), overrides)
    (model,) = unwrap_model(models)
    for name, weight in tiny_omni.randomise(model).named_parameters():
        if ".layers." in name and name.rstrip(string.digits).endswith(OUTPUT_WEIGHTS):
            weight *= sizes["num_layers"] ** -0.5
    model.language_model.output_layer.weight[: len(tiny_omni.SPECIAL_TOKENS)] = 0
    dist_checkpointing.save(model.sharded_state_dict(), folder)
