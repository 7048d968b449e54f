#!/usr/bin/env bash
# Answers an eval file on Slurm, then scores it: detached, in the foreground with --run, or not any more with stop.
# Usage: INFERENCE_BACKEND=NAME INFERENCE_CONFIG=FILE [KEY=VALUE]... bash run_inference_eval_pipeline.sh [--run DIR | stop DIR]
set -euo pipefail
# shellcheck source=avlm/inference/common/utils/_inference_lib.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../utils/_inference_lib.sh"
case "$#:${1:-}:${2:+given}" in
  0::) avlm_at_top pipeline ;;
  2:--run:given) avlm_at_top pipeline --run "$2" ;;
  2:stop:given) avlm_from_here stop -- "$2" ;;
  *) avlm_refuse "usage: [KEY=VALUE]... bash $0 [--run DIR | stop DIR]" ;;
esac
