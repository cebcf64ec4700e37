output_dir: runs/report_to
max_steps: 14
save_strategy: "no"

# The default options: step 5, then every 1000. The script must import trainer_callbacks.huggingface.
report_to: [tensorboard, layers]
