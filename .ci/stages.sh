# shellcheck shell=bash
# Shared by `run` and `long`: their environment, and a record of each stage's time and outcome.

if [[ -d ../shared/data ]]; then
  DURAX_TEST_DATA=$(cd ../shared/data && pwd)
  export DURAX_TEST_DATA
fi
# The oldest Python that Durax supports, which setup.sh would otherwise take last.
export PYTHON=${PYTHON:-python3.11 python3}
# Without bytecode, every process that a test starts would compile its libraries again.
unset PYTHONDONTWRITEBYTECODE
export PYTEST_ADDOPTS="-rsfE --durations 25"

LOGS=$(mktemp -d)
trap 'rm -rf "$LOGS"' EXIT

# stage NAME COMMAND ...
stage() {
  local name=$1 start=$SECONDS outcome=passed
  shift
  echo "=== $name, from $start s: $*"
  "$@" || outcome=FAILED
  printf '%-12s %5d s  %s\n' "$name" $((SECONDS - start)) $outcome >>"$LOGS/outcomes"
}

# The tests start its daemons themselves, on loopback.
install_slurm() {
  command -v slurmd >/dev/null && return
  apt-get update -qq && apt-get install -qq --yes --no-install-recommends slurm-wlm >/dev/null
}

summary() {
  echo "=== summary"
  cat "$LOGS/outcomes"
  if grep -q FAILED "$LOGS/outcomes"; then
    echo "=== FAILED after $SECONDS s"
    return 1
  fi
  [[ -n ${DURAX_TEST_DATA:-} ]] || echo "The tests that need DURAX_TEST_DATA did NOT run."
  echo "=== passed in $SECONDS s"
}
