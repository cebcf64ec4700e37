#!/bin/sh
# Profile an unchanged Trainer script through `accelerate launch`, with the options in a file.
here=$(dirname "$0")
trainer-plugins run --config "$here/options.yaml" -- accelerate launch --num_processes 1 "$here/plain_trainer.py"
