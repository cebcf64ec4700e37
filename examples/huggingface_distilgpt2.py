"""Profile the Hugging Face Trainer as it fine-tunes pretrained distilgpt2 (a 350 MB download) on Python's manual.

python examples/huggingface_distilgpt2.py
tensorboard --logdir runs/distilgpt2
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from trainer_callbacks.huggingface import LayerProfilerCallback

MODEL, LENGTH = "distilbert/distilgpt2", 64

if __name__ == "__main__":
    tokens = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values())[:50_000], verbose=False)["input_ids"]
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)

    profiler = LayerProfilerCallback(steps=[1], window=2)
    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(MODEL),
        args=TrainingArguments(
            output_dir="runs/distilgpt2",
            max_steps=4,
            per_device_train_batch_size=2,
            logging_steps=1,
            save_strategy="no",
            report_to="tensorboard",
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        callbacks=[profiler],
    )
    trainer.train()
    if trainer.is_world_process_zero():
        print(profiler.last_report)
