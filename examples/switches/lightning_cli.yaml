trainer:
  callbacks:
    - class_path: trainer_callbacks.lightning.LayerProfilerCallback
      init_args:
        steps: [2, 10]
        window: 2
        memory_limit: 500MB
