"""Profile a small byte-level language model under Lightning.

python examples/lightning_language_model.py
tensorboard --logdir lightning_logs
"""

from pydoc_data.topics import topics

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from trainer_callbacks.lightning import LayerProfilerCallback

LENGTH, WIDTH = 64, 96


class LanguageModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        block = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=4 * WIDTH, batch_first=True)
        self.encoder = nn.TransformerEncoder(block, num_layers=3)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, device=self.device)
        return self.head(self.encoder(self.tokens(tokens) + self.positions, mask=mask, is_causal=True))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    rows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, LENGTH + 1, LENGTH)
    profiler = LayerProfilerCallback(steps=[5])
    trainer = lightning.Trainer(
        max_steps=10, accumulate_grad_batches=2, gradient_clip_val=1.0, log_every_n_steps=1, callbacks=[profiler]
    )
    trainer.fit(LanguageModel(), DataLoader(rows, batch_size=8, shuffle=True))
    if trainer.is_global_zero:
        print(profiler.last_report)
