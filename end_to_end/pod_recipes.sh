#!/usr/bin/env bash
# Check the pod recipes without a pod: each launches in a dry run, and trains shrunk on a CPU.
#   end_to_end/pod_recipes.sh [RECIPE.yml ...]
set -euo pipefail
here=$(dirname "$0")
# shellcheck source=end_to_end/common.sh
source "$here/common.sh"

(($#)) || set -- "$here"/{tpu,gpu}/*.yml

cluster=(base_output_directory=gs://bucket/runs launch_cluster=pods launch_image=durax:test
  launch_check_storage=false)
# The sizes shrink. The architecture, the mesh's axes and the remat policy stay the recipe's.
shrunk=(
  "${TINY[@]/global_batch_size=*/global_batch_size=16}" hardware=cpu vocab_size=-1
  tokenizer_path=bytes steps=12 learning_rate=1e-2 eval_interval=-1 enable_tensorboard=false
)

for recipe in "$@"; do
  name=$(basename "$recipe" .yml)
  launchers=(xpk jobset)
  [[ $(durax config "$recipe") == *$'\nhardware: gpu'* ]] && launchers+=(slurm skypilot)
  for launcher in "${launchers[@]}"; do
    settings=("${cluster[@]}")
    [[ $launcher != slurm ]] || settings+=(launch_image=)
    durax launch "$launcher" "$recipe" "${settings[@]}" --dry-run >"$WORK/job"
    grep -q "model_name=" "$WORK/job" || fail "$name: the $launcher job doesn't name the model"
  done

  case $name in
    deepseek3-*)
      own=(
        base_num_decoder_layers=3 first_num_dense_layers=1 base_num_kv_heads=4 num_experts=32
        base_moe_mlp_dim=16 q_lora_rank=16 kv_lora_rank=16 qk_nope_head_dim=8 qk_rope_head_dim=8
        v_head_dim=8
      )
      ;;
    llama3.1-405b-*)
      own=(
        ici_tensor_parallelism=2 dcn_pipeline_parallelism=2 dcn_data_parallelism=2
        num_pipeline_microbatches=4
      )
      ;;
    *) own=() ;;
  esac
  JAX_NUM_CPU_DEVICES=8 durax train "$recipe" "${shrunk[@]}" "${own[@]}" "run_name=$name"
  [[ -d $WORK/$name/checkpoints/12 ]] || fail "$name: the last step has no checkpoint"
  python - "$WORK/$name/metrics.jsonl" <<'PYTHON' || fail "$name: the loss didn't fall by 1"
import json, sys
lines = [json.loads(line) for line in open(sys.argv[1])]
sys.exit(not lines[-1]["learning/loss"] < lines[0]["learning/loss"] - 1)
PYTHON
  echo "$name: launches with ${launchers[*]}, and trains shrunk"
done
