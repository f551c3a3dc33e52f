"""A small Hydra project: experiment files, a sweep and a schedule. Each run's settings and scores go to a CSV logger.

python examples/project/train.py data.source.root=data/flowers
python examples/project/train.py data.source.root=data/flowers experiment=progressive
python examples/project/train.py data.source.root=data/flowers experiment=folds
python examples/project/train.py data.source.root=data/flowers -m experiment=baseline,strong data.seed=0,1
"""

import hydra
import lightning
import torch
import torchvision
from omegaconf import DictConfig


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int, architecture: str, learning_rate: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = torchvision.models.get_model(architecture, num_classes=classes)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.learning_rate)

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.network(images), labels)
        self.log_dict({"loss": loss, "size": float(images.shape[-1])}, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self.network(images).argmax(1) == labels).float().mean(), sync_dist=True)


@hydra.main(config_path="configs", config_name="train", version_base="1.3")
def main(cfg: DictConfig) -> None:
    lightning.seed_everything(cfg.data.seed or 0, verbose=False)
    dm = hydra.utils.instantiate(cfg.data)
    hydra.utils.instantiate(cfg.trainer).fit(Classifier(dm.num_classes, **cfg.model), dm)


if __name__ == "__main__":
    main()
