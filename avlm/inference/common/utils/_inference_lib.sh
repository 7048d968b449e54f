# shellcheck shell=bash
# What the scripts share. A script may be reached through a link in another checkout, as `avlm link` makes them.

AVLM_CHECKOUT=$(cd -P "$(dirname "${BASH_SOURCE[0]}")/../../../.." && pwd)

# Each of these three takes the backend's name, then the script's own arguments.
avlm_submit() {
  avlm_refuse_arguments "${@:2}"
  avlm_at_top submit --backend "$1"
}

avlm_open_session() {
  avlm_refuse_arguments "${@:2}"
  avlm_at_top shell --backend "$1"
}

avlm_run_in_session() {
  avlm_refuse_arguments "${@:2}"
  if [ "${INSIDE_AVLM_INFERENCE_SESSION:-}" != 1 ]; then
    avlm_refuse "this runs inside the shell of launch_interactive_session.sh; elsewhere, use \`avlm run\`"
  elif [ "${AVLM_INFERENCE_BACKEND:-}" != "$1" ]; then
    avlm_refuse "this script is for $1, but the shell was opened for ${AVLM_INFERENCE_BACKEND:-no backend}"
  fi
  local ranks=${NPROC_PER_NODE:-${GPUS_PER_NODE:-0}} command=(run)
  if [ -n "${CLUSTER_PARAMS:-}" ]; then
    command+=(--cluster-params "$CLUSTER_PARAMS") # which gives the ranks too
  elif [ "$ranks" != 0 ]; then
    command+=(--ranks "$ranks")
  fi
  case ${DRY_RUN:-0} in
    0 | [Ff]alse | FALSE | no | off) avlm_at_top "${command[@]}" ;;
    *) echo "avlm ${command[*]}" ;;
  esac
}

# Takes the stage's name, then the script's own arguments.
avlm_stage() {
  avlm_refuse_arguments "${@:2}"
  avlm_from_here stage "$1"
}

# Becomes that avlm command, with relative paths starting at the top of the checkout.
avlm_at_top() {
  _avlm_find_top
  _avlm_find_python
  cd "$top" || exit
  _avlm_become "$@"
}

# The same for a command on a folder that exists, which may also be named from the working directory.
avlm_from_here() {
  _avlm_find_top
  _avlm_find_python
  AVLM_BASE_REPO_ROOT=${AVLM_BASE_REPO_ROOT:-$top} _avlm_become "$@"
}

avlm_refuse_arguments() {
  [ $# = 0 ] || avlm_refuse "this script takes no arguments; put settings before it, as in KEY=VALUE bash $0"
}

avlm_refuse() {
  echo "error: $1" >&2
  exit 2
}

# Sets `top` to the first checkout on the way from the name that was typed to this script.
_avlm_find_top() {
  local real place script
  real=$(realpath "$0")
  place=${real#"$AVLM_CHECKOUT"}
  script=$(realpath --no-symlinks "$0")
  while [[ $script != *"$place" && -L $script ]]; do
    script=$(cd -P "$(dirname "$script")" && realpath --no-symlinks "$(readlink "$script")")
  done
  top=${script%"$place"}
  [ "$top" != "$script" ] || top=$AVLM_CHECKOUT
  [[ $top != */@(site|dist)-packages ]] || top=$PWD
}

# Sets `python`. Training's watcher starts the scripts with no environment activated.
_avlm_find_python() {
  local candidates=("$AVLM_CHECKOUT"/{.venv,.venv-login,../../..}/bin/python python3) # the third is a wheel's
  local linked_by=$top/avlm/inference/.avlm-python
  [ ! -f "$linked_by" ] || candidates=("$(<"$linked_by")" "${candidates[@]}")
  [ -z "${AVLM_PYTHON:-}" ] || candidates=("$AVLM_PYTHON")
  for python in "${candidates[@]}"; do
    [[ $python != [!/]*/* ]] || python=$PWD/$python
    # Only 3.11 and later know -P.
    "$python" -P -c 'import huggingface_hub, ijson, jinja2, pydantic, safetensors, typer, yaml' 2>/dev/null && return
  done
  [ -z "${AVLM_PYTHON:-}" ] || avlm_refuse "AVLM_PYTHON $python is not Python 3.11 or later with avlm's dependencies"
  avlm_refuse "no Python 3.11 or later with avlm's dependencies was found. This sets one up:
  bash $(printf %q "$AVLM_CHECKOUT/avlm/inference/common/scripts/set_up_login_node.sh")"
}

# It runs the avlm that this script belongs to, installed or not. PYTHONPATH would follow a job into its container.
_avlm_become() {
  # So would the packages that lie beside a wheel.
  [[ $AVLM_CHECKOUT != */@(site|dist)-packages ]] || exec "$python" -P -m avlm "$@"
  exec "$python" -c 'import sys; sys.path[0] = sys.argv.pop(1); import avlm.__main__' "$AVLM_CHECKOUT" "$@"
}
