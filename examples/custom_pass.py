"""A pass of your own: it clips the gradients before every step, and the loop stays as it is."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nano_accel import accelerate
from nano_accel.passes import Job, Pass, register_pass


@register_pass
class Clip(Pass):
    name = "clip"

    def skip_reason(self, job: Job) -> str | None:
        return None if job.optimizers else "there is no optimizer"

    @contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        def clip(*_: object) -> None:
            torch.nn.utils.clip_grad_norm_(job.parameters(), 1.0)

        with job.optimizers[0].register_step_pre_hook(clip):  # removed when the call ends
            yield "the gradients' norm is at most 1"


@accelerate(passes=["clip"])
def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    model(torch.full((8, 1), 100.0)).sum().backward()
    optimizer.step()


if __name__ == "__main__":
    model = torch.nn.Linear(1, 1, bias=False)
    before = model.weight.item()
    train(model, torch.optim.SGD(model.parameters(), lr=0.5))
    print(f"The weight moved by {before - model.weight.item():.2f}, not 400.\n\n{train.report}")
