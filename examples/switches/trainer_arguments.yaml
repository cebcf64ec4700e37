output_dir: runs/arguments
max_steps: 14
save_strategy: "no"
report_to: tensorboard

profile_layers: true
profile_layers_steps: [2, 10]
profile_layers_window: 2
