#!/bin/sh
# Profile an unchanged Trainer script on two ranks.
trainer-plugins run --steps 2,10 -- torchrun --standalone --nproc-per-node 2 "$(dirname "$0")/plain_trainer.py"
