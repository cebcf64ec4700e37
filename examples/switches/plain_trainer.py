"""A Trainer script that knows nothing of the profiler. The `run_*.sh` recipes profile it."""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments


def train(arguments: TrainingArguments, callbacks: list | None = None) -> None:
    config = BertConfig(
        vocab_size=100, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
    )
    rows = [{"input_ids": row, "labels": row[0] % 2} for row in torch.randint(100, (256, 16))]
    Trainer(BertForSequenceClassification(config), arguments, train_dataset=rows, callbacks=callbacks).train()


if __name__ == "__main__":
    on_cpu = not torch.cuda.is_available()
    train(TrainingArguments("runs/plain", max_steps=14, save_strategy="no", report_to="tensorboard", use_cpu=on_cpu))
