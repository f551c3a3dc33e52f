"""Trains a small spam filter on a file of `label<TAB>text` lines, with DistilBERT's tokenizer.

python examples/text.py data/SMSSpamCollection

The tokenizer, about 500 kB, is downloaded from the Hugging Face Hub. The batches would go into DistilBERT itself
unchanged, as `model(**batch)`.
"""

import argparse
from pathlib import Path

import lightning
import torch
from torch import nn

from lightning_lazydata import LazyDataModule, Pipeline, Tokenize

Batch = dict[str, torch.Tensor]


class Classifier(lightning.LightningModule):
    """The mean of a text's token embeddings, and a linear layer."""

    def __init__(self, tokens: int, classes: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(tokens, 16), nn.Linear(16, classes)
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, batch: Batch) -> torch.Tensor:
        mask = batch["attention_mask"][:, :, None]
        return self.head((self.embedding(batch["input_ids"]) * mask).sum(1) / mask.sum(1))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 2e-2, fused=True)

    def training_step(self, batch: Batch) -> torch.Tensor:
        return nn.functional.cross_entropy(self(batch), batch["labels"])

    def validation_step(self, batch: Batch) -> None:
        right = self(batch).argmax(1) == batch["labels"]
        self.log("accuracy", right.float().mean(), prog_bar=True, batch_size=len(right))

    test_step = validation_step


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small text classifier on label<TAB>text lines.")
    parser.add_argument("root", type=Path)
    parser.add_argument("--tokenizer", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    lightning.seed_everything(0, verbose=False)
    tokenize = Tokenize(args.tokenizer, max_length=128)
    dm = LazyDataModule(
        {"name": "lines", "root": args.root, "format": "tsv"}, pipeline=Pipeline(fixed=[tokenize]), group_by_length=True
    )
    model = Classifier(tokenize.vocab_size, dm.num_classes)
    trainer = lightning.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False)
    trainer.fit(model, dm)
    print(f"test: accuracy {trainer.test(model, dm, verbose=False)[0]['accuracy']:.1%}")


if __name__ == "__main__":
    main()
