#!/usr/bin/env bash
# Submits a batch job, as `avlm submit` does.
# Usage: INFERENCE_CONFIG=FILE [KEY=VALUE]... bash sbatch_starter.sh
set -euo pipefail
# shellcheck source=avlm/inference/common/utils/_inference_lib.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../../../common/utils/_inference_lib.sh"
avlm_submit automodel "$@"
