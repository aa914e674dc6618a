#!/usr/bin/env bash
# A run is preempted and its newest checkpoint is damaged. The same command still ends with the
# losses of a run that nothing disturbed.
set -euo pipefail
cd "$(dirname "$0")/.."
source end_to_end/common.sh

TRAIN=(python train.py base.yml "${TINY[@]}" steps=300 log_period=100 eval_interval=-1
  checkpoint_period=10 max_num_checkpoints_to_keep=2 enable_checkpoint_standard_logger=true)
RUN=$WORK/broken

saved_steps() {
  durax checkpoints "$RUN" | awk 'NR > 1 { print $1 }'
}

losses() {
  python -c 'import json, sys
print({line["step"]: line["learning/loss"] for line in map(json.loads, sys.stdin)})' <"$1/metrics.jsonl"
}

exit_code() {
  "$@" >"$WORK/log" 2>&1 && echo 0 || echo $?
}

[[ $(exit_code "${TRAIN[@]}" run_name=straight) == 0 ]] || fail "$(cat "$WORK/log")"

# The job opens its log some time after `&`, and until then the first run's commits would match.
rm "$WORK/log"
"${TRAIN[@]}" run_name=broken 2>"$WORK/log" &
JOB=$!
until grep -qs '"event_type": "commit"' "$WORK/log"; do
  kill -0 $JOB || fail "the run ended before its first checkpoint: $(cat "$WORK/log")"
  sleep 0.02
done
kill -TERM $JOB
wait $JOB && CODE=0 || CODE=$?
[[ $CODE == 143 ]] || fail "SIGTERM gave exit code $CODE: $(cat "$WORK/log")"
read -r OLDER NEWEST <<<"$(saved_steps | xargs)"
grep -q "SIGTERM stopped the run at step $NEWEST\." "$WORK/log" || fail "the last step isn't saved"

DATA=("$RUN/checkpoints/$NEWEST"/ocdbt.process_0/values/*)
printf 'damage' | dd of="${DATA[0]}" bs=1 seek=5000 conv=notrunc status=none
[[ $(exit_code durax checkpoints "$RUN" --verify) == 1 ]] || fail "--verify missed the damage"

[[ $(exit_code "${TRAIN[@]}" run_name=broken) == 0 ]] || fail "$(cat "$WORK/log")"
grep -q "checkpoint $NEWEST is damaged" "$WORK/log" || fail "the restart didn't name the damage"
grep -q "resuming at step $OLDER " "$WORK/log" || fail "the restart didn't fall back to $OLDER"
[[ -d $RUN/checkpoints/$NEWEST.corrupt ]] || fail "the damaged checkpoint wasn't set aside"
[[ $(saved_steps | xargs) == "290 300" ]] || fail "other checkpoints stayed: $(saved_steps)"
[[ $(losses "$RUN") == "$(losses "$WORK/straight")" ]] || fail "the losses differ"

[[ $(exit_code "${TRAIN[@]}" run_name=broken base_emb_dim=64) == 2 ]] || fail "$(cat "$WORK/log")"
grep -q "base_emb_dim=64.*base_emb_dim=32" "$WORK/log" || fail "the changed key isn't named"

echo "preempted at step $NEWEST, fell back to step $OLDER, and all 300 losses match"
