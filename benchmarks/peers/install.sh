#!/usr/bin/env bash
# Install PyTorch and MaxText, each into an environment of its own:  install.sh FOLDER [pytorch]
# MaxText needs uv and Python 3.12. The benchmarks take the same folder as --peers.
set -euo pipefail
folder=${1:?give a folder outside the project}

python3 -m venv "$folder/pytorch"
"$folder/pytorch/bin/pip" install torch==2.13.0 'transformers>=5'
[[ ${2:-} == pytorch ]] && exit

uv venv --python 3.12 "$folder/maxtext"
install=(uv pip install --python "$folder/maxtext/bin/python" --compile-bytecode)
"${install[@]}" --no-deps maxtext==0.2.7
"${install[@]}" --resolution=lowest -r "$(find "$folder/maxtext" -name decoupled-requirements.txt)"
