# Answers with a LoRA adapter from NeMo AutoModel.
# Copy this file to default_lora_local.yaml and edit the copy. docs/settings.md lists every key.

inference_name: automodel_inference_lora
base_output_dir: avlm/inference/outputs/

model_name: nemotron_omni_hf
model_path: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16  # the base that the adapter was trained on
# An epoch_*_step_* folder, its model/, a checkpoints root with LATEST, or a PEFT folder.
adapter_path: /path/to/checkpoints/epoch_0_step_99
# Supplies the config, tokenizer or processor if the checkpoint lacks one.
hf_model_path: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16

data_path: /path/to/eval.jsonl
video_root: /path/to/videos  # remove this line to use the data file's folder

# The frame settings come from the checkpoint, if its training recorded them.
max_new_tokens: 256
