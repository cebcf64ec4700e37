"""A Trainer script that takes its arguments, and the profiler's, from YAML.

python examples/switches/trainer_yaml.py examples/switches/trainer_arguments.yaml
python examples/switches/trainer_yaml.py examples/switches/trainer_report_to.yaml
"""

import sys

from plain_trainer import train
from transformers import HfArgumentParser, TrainingArguments

from trainer_callbacks.huggingface import LayerProfilerArguments

if __name__ == "__main__":
    training, profiling = HfArgumentParser((TrainingArguments, LayerProfilerArguments)).parse_yaml_file(sys.argv[1])
    train(training, callbacks=profiling.callbacks())
