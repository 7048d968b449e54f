#!/usr/bin/env bash
# Writes a page with the judge's account of recurring failures.
# Usage: INFERENCE_DIR=DIR CLIENT_API_KEY=KEY [VLM_SCORER_CONFIG=FILE] bash run_qa_llm_judge_summary.sh
set -euo pipefail
# shellcheck source=avlm/inference/common/utils/_inference_lib.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../../inference/common/utils/_inference_lib.sh"
avlm_stage judge_summary "$@"
