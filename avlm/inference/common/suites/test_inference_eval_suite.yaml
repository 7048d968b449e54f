# Several pipelines at once. Copy this file to a name that ends in _local.yaml, edit the copy, and run:
#   SUITE_CONFIG=<the copy> bash avlm/inference/common/scripts/run_inference_eval_suite.sh
# Every key but suite_name and runs is a variable of docs/environment.md. Those up here hold for all runs.
# A run's own key beats them, and null takes one back. A variable in your environment beats both.

suite_name: test_suite
num_nodes: 2
MAX_INFERENCE_SAMPLES: 1000
MAX_INFERENCE_SAMPLES_SEED: 0
STAGES: inference,mcq,judge,judge_eval,judge_summary

runs:
  - INFERENCE_NAME: automodel_sft
    INFERENCE_BACKEND: automodel
    INFERENCE_CONFIG: avlm/inference/automodel/configs/default_sft_local.yaml

  - INFERENCE_NAME: automodel_lora
    INFERENCE_BACKEND: automodel
    INFERENCE_CONFIG: avlm/inference/automodel/configs/default_lora_local.yaml
    ADAPTER_PATH: /path/to/checkpoints/epoch_0_step_99

  - INFERENCE_NAME: mbridge_lora
    INFERENCE_BACKEND: megatron_bridge
    INFERENCE_CONFIG: avlm/inference/megatron-bridge/configs/default_lora_fsdp_local.yaml
