#!/usr/bin/env bash
# Starts a detached pipeline for each run of a suite.
# Usage: SUITE_CONFIG=FILE [KEY=VALUE]... bash run_inference_eval_suite.sh
set -euo pipefail
# shellcheck source=avlm/inference/common/utils/_inference_lib.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../utils/_inference_lib.sh"
avlm_refuse_arguments "$@"
avlm_at_top suite
