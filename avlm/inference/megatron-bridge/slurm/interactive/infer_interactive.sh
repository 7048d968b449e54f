#!/usr/bin/env bash
# Runs inside that shell, as `avlm run` does.
# Usage: INFERENCE_CONFIG=FILE [KEY=VALUE]... bash infer_interactive.sh
set -euo pipefail
# shellcheck source=avlm/inference/common/utils/_inference_lib.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../../../common/utils/_inference_lib.sh"
avlm_run_in_session megatron_bridge "$@"
