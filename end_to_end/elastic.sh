#!/usr/bin/env bash
# Breaks the nodes of a Ray cluster under a job, which must still end with an undisturbed run's losses.
# With no arguments, a spare replaces the first node. With --faults 2, another job shrinks and grows.
# The full form: elastic.sh --faults 50 [--seed N]
set -euo pipefail
cd "$(dirname "$0")/.."
source end_to_end/common.sh

python -m end_to_end.elastic "$WORK" "${TINY[@]}" "$@" || fail "a job on Ray did not survive its faults"
