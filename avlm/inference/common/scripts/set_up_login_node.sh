#!/usr/bin/env bash
# Makes .venv-login in avlm's checkout: all that a login node needs, and no torch. The other scripts find it there.
# It needs Python 3.8 or later with pip. If there is no Python 3.11 or later, uv downloads one.
# Usage: bash set_up_login_node.sh
set -euo pipefail
cd "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../../../.."
if [ $# != 0 ] || [ ! -f pyproject.toml ]; then
  echo "error: this script takes no arguments, and runs from a checkout of avlm" >&2
  exit 2
fi
unset PYTHONPATH # pip would take what lies there for installed
tools=$PWD/.venv-tools python=$PWD/.venv-login/bin/python

python3 -m pip install --quiet --upgrade --target "$tools" uv
UV_PYTHON_INSTALL_DIR=$tools/pythons "$tools/bin/uv" venv --no-project --clear --python '>=3.11,<3.13' .venv-login

# The rest is pip's work, since a site's mirror is set up for pip. Debian's Pythons have no ensurepip.
python3 -m pip install --quiet --target "$("$python" -c 'import site; print(site.getsitepackages()[0])')" pip
"$python" - >"$tools/requirements.txt" <<'PYTHON'
import tomllib

project = tomllib.load(open("pyproject.toml", "rb"))["project"]
for line in project["dependencies"] + project["optional-dependencies"]["judge"]:
    if not line.startswith(("torch", "transformers", "accelerate", "num2words")):
        print(line)
PYTHON
"$python" -m pip install --quiet --no-warn-conflicts --requirement "$tools/requirements.txt"
"$python" -m pip install --quiet --no-deps --editable .
echo "Done. The scripts will use $python, and the command is $PWD/.venv-login/bin/avlm"
