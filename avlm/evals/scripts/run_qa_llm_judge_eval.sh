#!/usr/bin/env bash
# Counts up the judge's saved verdicts. It needs no key.
# Usage: INFERENCE_DIR=DIR bash run_qa_llm_judge_eval.sh
set -euo pipefail
# shellcheck source=avlm/inference/common/utils/_inference_lib.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../../inference/common/utils/_inference_lib.sh"
avlm_stage judge_eval "$@"
