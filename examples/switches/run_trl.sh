#!/bin/sh
# Profile TRL's own command line: run_trl.sh MODEL DATASET [more arguments for `trl sft`]
model=$1 dataset=$2
shift 2
trainer-plugins run --steps 2 --window 2 -- \
  trl sft --model_name_or_path "$model" --dataset_name "$dataset" \
  --output_dir runs/trl --report_to tensorboard --max_steps 6 --save_strategy no "$@"
