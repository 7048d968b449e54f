# shellcheck shell=bash
# What the backends' Slurm scripts share. Each function takes the backend's name, then the script's own arguments.

AVLM_CHECKOUT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../../../.." && pwd)

avlm_submit() {
  _avlm_refuse_arguments "${@:2}"
  _avlm submit --backend "$1"
}

avlm_open_session() {
  _avlm_refuse_arguments "${@:2}"
  _avlm shell --backend "$1"
}

avlm_run_in_session() {
  _avlm_refuse_arguments "${@:2}"
  if [ "${INSIDE_AVLM_INFERENCE_SESSION:-}" != 1 ]; then
    _avlm_refuse "this runs inside the shell of launch_interactive_session.sh; elsewhere, use \`avlm run\`"
  elif [ "${AVLM_INFERENCE_BACKEND:-}" != "$1" ]; then
    _avlm_refuse "this script is for $1, but the shell was opened for ${AVLM_INFERENCE_BACKEND:-no backend}"
  fi
  local ranks=${NPROC_PER_NODE:-${GPUS_PER_NODE:-0}} command=(run)
  [ "$ranks" = 0 ] || command+=(--ranks "$ranks")
  case ${DRY_RUN:-0} in
    0 | [Ff]alse | FALSE | no | off) _avlm "${command[@]}" ;;
    *) echo "avlm ${command[*]}" ;;
  esac
}

_avlm() {
  local python=${AVLM_PYTHON:-$AVLM_CHECKOUT/.venv/bin/python}
  [ -n "${AVLM_PYTHON:-}" ] || [ -x "$python" ] || python=python3
  cd "$AVLM_CHECKOUT" || exit # relative paths start here, and Python finds avlm here
  "$python" -c 'import sys, jinja2, pydantic, safetensors, typer, yaml; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
    _avlm_refuse "$python is not Python 3.11 or later with avlm's light dependencies; see avlm/inference/README.md"
  exec "$python" -m avlm "$@"
}

_avlm_refuse_arguments() {
  [ $# = 0 ] || _avlm_refuse "this script takes no arguments; put settings before it, as in KEY=VALUE bash $0"
}

_avlm_refuse() {
  echo "error: $1" >&2
  exit 2
}
