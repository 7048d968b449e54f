# Answers with Nemotron Omni thinking first, sampled as its model card prescribes. docs/asking.md explains these keys.
# Copy this file to default_thinking_local.yaml and edit the copy. docs/settings.md lists every key.

inference_name: automodel_inference_thinking
base_output_dir: avlm/inference/outputs/

model_name: nemotron_omni_hf
model_path: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16  # or your own checkpoint, or add an adapter_path

data_path: /path/to/eval.jsonl
video_root: /path/to/videos  # remove this line to use the data file's folder

reasoning: true
temperature: 0.6
top_p: 0.95
max_new_tokens: 20480  # the thought and the answer
reasoning_budget: 16384  # the model is told this
reasoning_grace: 1024  # and its thought is shut this many tokens later
