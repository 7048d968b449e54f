# Answers with an SFT checkpoint that Megatron-Bridge saved as torch_dist.
# Copy this file to default_sft_local.yaml and edit the copy. docs/settings.md lists every key.

inference_name: mbridge_inference_sft
base_output_dir: avlm/inference/outputs/

model_name: nemotron_omni_mbridge
# A run folder, or one of its iter_* folders.
model_path: /path/to/checkpoints/iter_0000100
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
