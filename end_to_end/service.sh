#!/usr/bin/env bash
# Trains with a WebSocket client attached, stops early, uploads the best checkpoint, and starts a
# second run from the registry, whose first evaluation has to equal the stored score.
set -euo pipefail
# shellcheck source=end_to_end/common.sh
source "$(dirname "$0")/common.sh"
unset MLFLOW_TRACKING_URI
export MLFLOW_DISABLE_TELEMETRY=true

# Too little text to learn from without overfitting, so the held-out loss soon turns upward.
python -c 'import this' >"$WORK/text"
head -n 8 "$WORK/text" >"$WORK/train.txt"
tail -n 8 "$WORK/text" >"$WORK/held_out.txt"
COMMON=("${TINY[@]}" "train_files=$WORK/train.txt" "eval_files=$WORK/held_out.txt")
FIRST=(
  "${COMMON[@]}" run_name=first steps=1000 warmup_steps_fraction=0.01 eval_interval=10
  early_stopping_patience=3 registry=mlflow registry_model_name=zen registry_tag_versioning=true
)

touch "$WORK/first.log"
python "$(dirname "$0")/service_client.py" "$WORK/first.log" >"$WORK/stream.jsonl" &
client=$!
durax train base.yml "${FIRST[@]}" status_port=0 2>>"$WORK/first.log" ||
  { kill "$client"; fail "the first run: $(cat "$WORK/first.log")"; }
wait "$client" || fail "the client lost the stream"
grep "^Stopped early at step" "$WORK/first.log" || fail "no early stop: $(cat "$WORK/first.log")"

durax train base.yml "${FIRST[@]}" 2>"$WORK/again.log" || fail "again: $(cat "$WORK/again.log")"
grep -q "^Stopped early at step" "$WORK/again.log" || fail "the run did not stay stopped"

# A rate of 0 leaves the weights as they came until the first evaluation.
durax train base.yml "${COMMON[@]}" run_name=second load_parameters_path=models:/zen/latest \
  steps=1 learning_rate=0 2>"$WORK/second.log" || fail "the second run: $(cat "$WORK/second.log")"

python - "$WORK" <<'PYTHON' || fail "the stream, the registry and the runs disagree"
import sys

import mlflow

from durax.logging import read_json_lines

work = sys.argv[1]
lines = read_json_lines(f"{work}/first/metrics.jsonl")
scores = {line["step"]: line["eval/avg_loss"] for line in lines if "eval/avg_loss" in line}
best = min(scores, key=scores.get)
assert [line["step"] for line in lines] == list(range(1, best + 31)), (best, len(lines))

stream = read_json_lines(f"{work}/stream.jsonl")
streamed = {s["step"]: s["metrics"]["learning/loss"] for s in stream if s["step"]}
assert len(streamed) > 1
assert list(streamed.values()) == [line["learning/loss"] for line in lines[min(streamed) - 1 :]]
assert (stream[-1]["state"], stream[-1]["reason"]) == ("finished", "early_stopping"), stream[-1]

client = mlflow.MlflowClient(*[f"sqlite:///{work}/mlflow/registry.db"] * 2)
versions = sorted(client.search_model_versions("name = 'zen'"), key=lambda v: int(v.version))
records = [step for step in scores if all(scores[step] < scores[s] for s in scores if s < step)]
expected = [(str(step), f"v1.{index}") for index, step in enumerate(records)]
assert [(v.tags["durax.step"], v.tags["version"]) for v in versions] == expected, versions

stored = client.get_run(versions[-1].run_id).data.metrics["eval/avg_loss"]
(second,) = read_json_lines(f"{work}/second/metrics.jsonl")
assert second["eval/avg_loss"] == stored == scores[best], (second, stored, scores)
print(f"{len(stream)} messages, {len(versions)} uploads; step {best} scores {stored} in both runs")
PYTHON
