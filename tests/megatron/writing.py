"""Has Bridge write what the fixtures lack. These run in a process that has Bridge."""

import json
import shutil
import string
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.bridge.models.nemotron_omni.nemotron_omni_bridge import NemotronOmniBridge
from megatron.bridge.peft.utils import create_peft
from megatron.bridge.training.checkpointing import apply_peft_adapter_filter_to_state_dict
from megatron.bridge.training.config import ConfigContainer
from megatron.bridge.utils.yaml_utils import dump_dataclass_to_yaml
from megatron.core import dist_checkpointing
from megatron.core.inference.utils import InferenceMode
from megatron.core.utils import unwrap_model
from transformers import PreTrainedConfig

from avlm.checkpoints.megatron.index import read_iteration
from avlm.config.parallelism import WHOLE
from avlm.inference.common.models.megatron import adjustments
from avlm.inference.common.models.megatron.model import build_model
from tests.checkpoints.test_megatron import edit_run_config
from tests.support import tiny_omni

OUTPUT_WEIGHTS = ("out_proj.weight", "linear_proj.weight", "linear_fc2.weight")


def _write_run_config(folder, like, **sections):
    sections = {name: ConfigContainer._convert_value_to_dict(section) for name, section in sections.items()}
    dump_dataclass_to_yaml(like.run_config | sections, str(folder / "run_config.yaml"))


@torch.no_grad()
def write_adapter(base: Path, folder: Path, options, prompt, steps):
    """Saves an adapter of noise. Returns its greedy logits from Bridge's own forward pass, with no cache."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    iteration, peft = read_iteration(base), create_peft({"dim": 4, "alpha": 8, **options})
    model = build_model(iteration, None, WHOLE, torch.float32, "relu2")
    peft([model])
    peft.set_params_to_save([model])
    torch.manual_seed(0)
    for parameter in (parameter for name, parameter in model.named_parameters() if ".adapter." in name):
        parameter += 0.2 * torch.randn_like(parameter)
    folder.mkdir()
    dist_checkpointing.save(
        apply_peft_adapter_filter_to_state_dict({"model": model.sharded_state_dict()}, peft), folder
    )
    sizes = {"tensor_model_parallel_size": 1, "expert_tensor_parallel_size": 1}
    _write_run_config(folder, iteration, peft=peft, model=iteration.section("model") | sizes)

    tokens, logits = list(prompt), []
    with InferenceMode.active():
        for _ in range(steps):
            logits.append(model.eval()(torch.tensor([tokens]), runtime_gather_output=True)[0, -1])
            tokens.append(int(logits[-1].argmax()))
    return torch.stack(logits).numpy()


def describe_by_builder(base: Path, hf_folder: Path):
    """Replaces the base's model config by the newer kind, which Bridge 0.8's own import writes."""
    values = json.loads((hf_folder / "config.json").read_text())
    sections = {name: PreTrainedConfig(**values.pop(name)) for name in ("llm_config", "sound_config", "vision_config")}
    hf_config = PreTrainedConfig(**values)
    vars(hf_config).update(sections)
    iteration, config = read_iteration(base), NemotronOmniBridge().hf_config_to_model_config(hf_config)
    config.tensor_model_parallel_size = iteration.section("model")["tensor_model_parallel_size"]
    config.moe_permute_fusion = False  # a kernel of Transformer Engine's
    _write_run_config(base, iteration, model=config)


@torch.no_grad()
def write_random_base(folder: Path, like: Path, sizes):
    """A model of other sizes than `like`. Together, its layers add about as much to an embedding as it holds."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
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
