#!/usr/bin/env bash
# Make or refresh .venv from the pinned versions, then run a command in it.
#   ./setup.sh [DEVICE=cpu|gpu|tpu] [VENV=folder] [EXTRAS=hf,gcp,...] [COMMAND ...]
# DEVICE is remembered, and extras stay. The development tools install when a command first asks for one.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv
device=
extras=

fail() {
  echo "setup.sh: $*" >&2
  exit 2
}

while [[ ${1:-} =~ ^(DEVICE|VENV|EXTRAS)= ]]; do
  case $1 in
    DEVICE=*) device=${1#*=} ;;
    VENV=*) venv=${1#*=} ;;
    EXTRAS=*) extras=${1#*=} ;;
  esac
  shift
done
[[ $venv == /* ]] || venv=$PWD/$venv
device=${device:-$(cat "$venv/durax-device" 2>/dev/null || echo cpu)}
[[ $device =~ ^(cpu|gpu|tpu)$ ]] || fail "DEVICE=$device should be cpu, gpu or tpu"
for extra in ${extras//,/ }; do
  grep -qF -e "$extra = [" <(sed -n '/optional-dependencies/,/^$/p' "$root/pyproject.toml") ||
    fail "EXTRAS=$extras: pyproject.toml has no extra named $extra"
done

# Python 3.11 comes last, since it is held to an older and slower JAX.
find_python() {
  # A pyenv shim fails for a version that is installed but not selected, so look behind the shims.
  local unselected=("${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[23]*/bin/python)
  local candidates=(python3.12 python3.13 "${unselected[@]}" python3 python python3.11)
  [[ -z ${PYTHON:-} ]] || read -ra candidates <<<"$PYTHON"
  for python in "${candidates[@]}"; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && return
  done
  fail "Durax needs Python 3.11 or newer. Install one, or name it with PYTHON=path"
}

# Runs pip unless it has already run on the same files in the same place.
install() {
  local name=$1 source=$2 stamp
  shift 2
  stamp="$root $(cksum <"$source")"
  [[ $(cat "$venv/durax-$name" 2>/dev/null) == "$stamp" ]] && return
  echo "setup.sh: installing $name into $venv" >&2
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2
  echo "$stamp" >"$venv/durax-$name"
}

# The pins are complete, so pip has nothing to resolve.
install_pins() {
  install "$1" "$root/requirements/$1.txt" --no-deps --requirement "$root/requirements/$1.txt" "${@:2}"
}

if [[ ! -x $venv/bin/pip || ! -x $venv/bin/python ]]; then
  find_python
  "$python" -m venv "$venv" >&2
fi
install_pins "$device"
if [[ $device == tpu ]]; then
  # The pinned JAX names the libtpu that it needs.
  install libtpu "$root/requirements/tpu.txt" --constraint "$root/requirements/tpu.txt" 'jax[tpu]'
fi
echo "$device" >"$venv/durax-device"
install durax "$root/pyproject.toml" --no-deps --editable "$root"
for extra in ${extras//,/ }; do
  # The development pins hold every extra's libraries.
  pins=$root/requirements/dev.txt
  install "extra-$extra" "$pins" --constraint "$pins" --editable "${root}[$extra]"
done
if [[ ${1:-} =~ ^(pytest|ruff|mypy|lint-imports)$ || "${2:-} ${3:-}" == "-m pytest" ]]; then
  # Most of their modules are never imported, so none is compiled ahead.
  install_pins dev --no-compile
  install torch "$root/requirements/torch.txt" --requirement "$root/requirements/torch.txt" --no-compile
fi

export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
[[ $# == 0 ]] || exec "$@"
