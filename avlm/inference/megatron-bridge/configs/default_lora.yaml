# Answers with a LoRA adapter that Megatron-Bridge saved as torch_dist.
# Copy this file to default_lora_local.yaml and edit the copy. docs/settings.md lists every key.

inference_name: mbridge_inference_lora
base_output_dir: avlm/inference/outputs/

model_name: nemotron_omni_mbridge
# The base that the adapter was trained on: a Megatron checkpoint, an HF folder or a hub id.
model_path: /path/to/base_checkpoint
# A run folder, or one of its iter_* folders.
adapter_path: /path/to/checkpoints/iter_0000100
# Supplies the config, tokenizer and processor. Its weights are not needed.
hf_model_path: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
is_fsdp: false  # the format is detected, and a contradiction gets a warning

# How inference splits the model. These need not be the sizes that it was trained with.
# Raise them only if the model doesn't fit one GPU: a split needs that many GPUs, and turns off CUDA graphs.
tensor_model_parallel_size: 1
expert_model_parallel_size: 1
expert_tensor_parallel_size: 1

data_path: /path/to/eval.jsonl
video_root: /path/to/videos  # remove this line to use the data file's folder

# The frame settings come from the checkpoint, if its training recorded them.
max_new_tokens: 256
