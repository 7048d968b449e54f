#!/usr/bin/env bash
# Opens a shell on one node, as `avlm shell` does.
# Usage: [KEY=VALUE]... bash launch_interactive_session.sh
set -euo pipefail
# shellcheck source=avlm/inference/common/utils/_inference_lib.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../../../common/utils/_inference_lib.sh"
avlm_open_session automodel "$@"
