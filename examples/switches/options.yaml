# For `trainer-plugins run --config`, or as the value of PROFILE_LAYERS.
steps: [2, 10]
window: 2
memory_limit: 500MB
