# Answers with an SFT checkpoint, or the base model from NeMo AutoModel.
# Copy this file to default_sft_local.yaml and edit the copy. docs/settings.md lists every key.

inference_name: automodel_inference_sft
base_output_dir: avlm/inference/outputs/

model_name: nemotron_omni_hf
# A hub id, an HF folder, an epoch_*_step_* folder (consolidated or not), or a checkpoints root with LATEST.
model_path: /path/to/checkpoints/epoch_0_step_99
# Supplies the config, tokenizer or processor if the checkpoint lacks one.
hf_model_path: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16

data_path: /path/to/eval.jsonl
video_root: /path/to/videos  # remove this line to use the data file's folder

# The frame settings come from the checkpoint, if its training recorded them.
max_new_tokens: 256
