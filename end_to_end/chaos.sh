#!/usr/bin/env bash
# Breaks runs at random moments, and checks that they still end with an undisturbed run's weights.
# With no arguments, each kind of fault strikes once. The full form: chaos.sh --faults 300 [--seed N]
# With --minio, every job has two processes, and its run and tokens on a MinIO that this starts.
set -euo pipefail
cd "$(dirname "$0")/.."
source end_to_end/common.sh

python -m end_to_end.chaos "$WORK" "${TINY[@]}" "$@" || fail "a run did not survive its faults"
