"""Fine-tune pretrained Whisper tiny (a 150 MB download) on made-up clips. docs/guide.md takes it from slow to fixed.

The script knows nothing of the profiler:

trainer-plugins run --log-dir runs/slow -- python examples/whisper_fine_tuning.py
"""

import argparse

import torch
from transformers import AutoProcessor, Trainer, TrainingArguments, WhisperForConditionalGeneration

MODEL, RATE = "openai/whisper-tiny", 16_000


class Tones(torch.utils.data.Dataset):
    def __init__(self):
        self.processor = AutoProcessor.from_pretrained(MODEL)

    def __len__(self):
        return 100

    def __getitem__(self, index):
        hertz = 200 + index
        sound = torch.sin(2 * torch.pi * hertz * torch.arange(10 * RATE) / RATE).numpy()
        features = self.processor.feature_extractor(sound, sampling_rate=RATE, return_tensors="pt").input_features
        labels = self.processor.tokenizer(f"A tone of {hertz} hertz.", padding="max_length", max_length=16).input_ids
        return {"input_features": features[0], "labels": torch.tensor(labels)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--attention", default="eager")
    parser.add_argument("--max-steps", type=int, default=10)
    choices = parser.parse_args()
    Trainer(
        model=WhisperForConditionalGeneration.from_pretrained(MODEL, attn_implementation=choices.attention),
        args=TrainingArguments(
            output_dir="runs/whisper",
            max_steps=choices.max_steps,
            per_device_train_batch_size=1,
            dataloader_pin_memory=False,
            save_strategy="no",
            report_to="none",
        ),
        train_dataset=Tones(),
    ).train()
