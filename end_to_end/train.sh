#!/usr/bin/env bash
# The quickstart as a new user meets it: from an installed wheel, in an empty folder.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=end_to_end/common.sh
source "$root/end_to_end/common.sh"

python -m pip install --quiet --disable-pip-version-check --no-deps --target "$WORK/site" "$root"
export PYTHONPATH=$WORK/site
mkdir "$WORK/empty"
cd "$WORK/empty"
[[ $(python -c 'import durax; print(durax.__file__)') == "$WORK"/site/* ]] || fail "not the wheel"

"$WORK/site/bin/durax" train base.yml "$CACHE" 2>log || fail "$(cat log)"
grep -q "^step 300/300" log || fail "no readable line for the last step: $(cat log)"
grep -q "The run is in $(pwd -P)/runs/default" log || fail "it doesn't say where the run is"

python - <<'PYTHON' || fail "the run's files are wrong"
from durax.logging import read_events, read_json_lines

lines = read_json_lines("runs/default/metrics.jsonl")
assert [line["step"] for line in lines] == list(range(1, 301))
scores = {line["step"]: line["eval/avg_loss"] for line in lines if "eval/avg_loss" in line}
assert list(scores) == [100, 200, 300], scores
assert lines[0]["learning/loss"] > 5 and scores[300] < min(scores[100], 2.2), scores
events = [event["event_type"] for event in read_events("runs/default")]
assert events == ["run_start", "compile", "save", "commit", "run_end"], events
PYTHON

sample=$(sed -n 's/^To sample from it: *//p' log)
[[ $(eval "$sample" max_new_tokens=20) == "def "?* ]] || fail "the suggested command: $sample"

status=0
"$WORK/site/bin/durax" train base.yml base_emb_dim=64 2>log || status=$?
[[ $status == 2 ]] || fail "a changed model gave exit code $status"
grep -q "base_emb_dim=64.*base_emb_dim=128" log || fail "the refusal is unclear: $(cat log)"
