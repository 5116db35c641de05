import copy
import io

import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from zoo.parts import descend, sgd

import nano_accel
from nano_accel.distributed.split import cross_entropy
from nano_accel.system.patching import patched

BATCH, LENGTH, WORDS = 5, 7, 15_013


def smoothed(x, y):
    return F.cross_entropy(x.flatten(0, 1), y.flatten(), label_smoothing=0.1, ignore_index=3)


def weighted(x, y):
    weight = torch.linspace(0.5, 2, WORDS)
    return nn.CrossEntropyLoss(weight, ignore_index=3)(x.permute(0, 2, 1), y)


def usual(x, y):
    return F.cross_entropy(x.view(-1, x.size(-1)), y.view(-1))


def after_reads(x, y):
    accuracy = (x.argmax(-1) == y).double().mean()
    if nano_accel.is_main():
        str(x), x.detach().numpy(), usual(x, y).item()
    return usual(x, y) + accuracy


SHARED = {
    "view": usual,
    "transpose": lambda x, y: F.cross_entropy(x.transpose(1, 2), y, reduction="sum") / 9,
    "shift": lambda x, y: usual(x[..., :-1, :].contiguous().to(x.dtype), y[:, 1:].contiguous()),
    "last": lambda x, y: F.cross_entropy(x[:, -1], y[:, 0]),
    "masked": lambda x, y: (F.cross_entropy(x.movedim(2, 1), y, reduction="none") * y / 9).mean(),
    "nll": lambda x, y: F.nll_loss(x.reshape(-1, WORDS), y.flatten(), ignore_index=3),
    "smoothed": smoothed,
    "weighted": weighted,
    "with a penalty": lambda x, y: usual(x, y) + x.logsumexp(-1).square().mean(),
    "after reads": after_reads,
}


def changed_unseen(x, y):
    x.data[..., 0] = 5
    return usual(x, y)


def hooked(x, y):
    x.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    return usual(x, y)


def watched_by_one(x, y):
    loss = usual(x, y)
    if nano_accel.is_main():
        x.retain_grad()
    return loss


def second_order(x, y):
    (gradient,) = torch.autograd.grad(usual(x, y), x, create_graph=True)
    return gradient.square().sum()


def changed_afterwards(x, y):
    loss = hooked(x, y)
    x.detach().zero_()
    return loss


WHOLE = {
    "in place": lambda x, y: usual(x.div_(2), y),
    "fewer classes": lambda x, y: usual(x[..., :100].contiguous(), y),
    "other rows": lambda x, y: usual(x.view(-1, WORDS)[[0, 0, 2]], y[0, :3]),
    "soft targets": lambda x, y: F.cross_entropy(x[0], torch.rand(LENGTH, WORDS)),
    "detached": lambda x, y: usual(x.detach().requires_grad_(), y) + x.mean(),
    **{f.__name__: f for f in (changed_unseen, hooked, watched_by_one, second_order)},
    "changed afterwards": changed_afterwards,
}


def batch():
    return torch.randn(BATCH, LENGTH, 4), torch.randint(6, (BATCH, LENGTH))


def training(loss_of, shared):
    def train(model, optimizer):
        rows, losses = [], []

        def counted(ctx, values, *args, plain=cross_entropy._logit_gradients):
            rows.append(len(values))
            return plain(ctx, values, *args)

        with patched(cross_entropy, "_logit_gradients", counted):
            for x, y in (batch(), batch(), batch()):
                output = model(x)
                losses.append(descend(optimizer, loss_of(output, y)))
        if shared and nano_accel.world_size() > 1:
            assert sum(nano_accel.all_gather(sum(rows))) == 3 * BATCH * LENGTH
        return losses, output.detach(), output.grad if output.retains_grad else None

    def make():
        return train, (model := nn.Linear(4, WORDS)), sgd(model)

    return make


@pytest.mark.parametrize("name", SHARED)
def test_a_loss_is_plain_and_each_row_is_done_by_one_worker(name):
    oracle.check(training(SHARED[name], True), 2)


@pytest.mark.parametrize("name", WHOLE)
def test_the_loop_cannot_tell(name):
    oracle.check(training(WHOLE[name], False), 2)


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.RNN(4, 4), nn.Linear(4, WORDS)

    def forward(self, x):
        return self.out(self.rnn(x)[0]).view(-1, WORDS).log_softmax(1)


def test_a_sequence_first_model_has_its_rows_interleaved(workers):
    def train(model, optimizer):
        return [
            descend(optimizer, F.nll_loss(model(x), y.flatten())) for x, y in (batch(), batch())
        ]

    oracle.check(lambda: (train, (model := SequenceFirst()), sgd(model)), workers)


def test_outputs_that_are_kept_saved_and_returned_stay_right():
    def run(model):
        kept, saved = [], io.BytesIO()
        first = usual(model(batch()[0]), batch()[1])  # only its graph holds that output
        with torch.inference_mode():
            for step in range(6):
                x, y = batch()
                output = model(x)
                if step % 2:
                    output[..., 1] = 7
                kept += [usual(output, y), output if nano_accel.is_main() else None]
        first.backward()
        with torch.no_grad():
            output = model(batch()[0])
        torch.save(output, saved)
        copies = copy.deepcopy(output), torch.load(io.BytesIO(saved.getvalue()))
        assert {type(each) for each in (*copies, output + 1)} == {torch.Tensor}
        return kept, copies, output

    oracle.check(lambda: (run, nn.Linear(4, WORDS)), 2)


def test_a_target_out_of_range_raises_the_plain_error():
    @nano_accel.accelerate(num_processes=2)
    def run(model):
        x, y = batch()
        usual(model(x), y + WORDS)

    with oracle.seeded(), pytest.raises(IndexError, match="out of bounds"):
        run(nn.Linear(4, WORDS))


@pytest.mark.parametrize("inside", [False, True])
def test_an_output_in_bfloat16_has_the_plain_loss(inside):
    def run(model):
        x, y = torch.randn(4 * BATCH, LENGTH, 4), torch.randint(6, (4 * BATCH, LENGTH))
        with torch.autocast("cpu"):
            output = model(x)
            loss = usual(output, y)
        loss = loss if inside else usual(output.float(), y)
        loss.backward()
        return loss.item(), loss.dtype == torch.float32

    oracle.check(lambda: (run, nn.Linear(4, WORDS)), 2, dtype=torch.float32, tolerance=2e-2)
