#!/usr/bin/env bash
# Scores the multiple-choice rows: by the strict rule under the old keys, and by the careful one beside them.
# Usage: INFERENCE_DIR=DIR bash run_mcq_eval.sh
set -euo pipefail
# shellcheck source=avlm/inference/common/utils/_inference_lib.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../../inference/common/utils/_inference_lib.sh"
avlm_stage mcq "$@"
