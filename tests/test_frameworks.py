"""Hugging Face's and Lightning's trainers, which build and wrap everything themselves."""

import forcing
import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from nano_accel import accelerate

pytestmark = pytest.mark.usefixtures("kernels")


def hugging_face(folder):
    config = transformers.DistilBertConfig(
        vocab_size=50, n_layers=1, n_heads=2, dim=32, hidden_dim=64
    )
    rows = [{"input_ids": torch.randint(50, (12,)), "labels": n % 2} for n in range(24)]
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        learning_rate=1e-2,
        adam_epsilon=1e-3,
        report_to=[],
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        model_init=lambda: transformers.DistilBertForSequenceClassification(config),
        args=arguments,
        train_dataset=rows,
    )
    trainer.train()
    return trainer.model.state_dict()


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 4))

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2, eps=1e-3)

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(24, 3, 8, 8), torch.randint(4, (24,))), 8)


def with_lightning(folder):
    trainer = lightning.Trainer(max_epochs=1, default_root_dir=folder, logger=False)
    trainer.fit(model := Lit())
    return model.state_dict()


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize("script", [hugging_face, with_lightning])
def test_a_trainer_gets_our_kernels_and_plains_weights(script, tmp_path):
    fast, weights = accelerate(script), []
    with forcing.forced("first"), forcing.native_calls() as seen:
        for each in (script, fast):
            torch.manual_seed(0)
            weights.append(each(tmp_path / str(len(weights))))
    assert_close(*weights, atol=1e-5, rtol=1e-4)
    assert "matmul" in fast.report.operators and fast.report.steps == 3
    assert seen >= {"gemm", "adam_step"}
