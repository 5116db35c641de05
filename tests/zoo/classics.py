"""The shapes of the well-known examples."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from zoo.parts import ConvNet, adam, batches, classify, descend, mlp, sgd


def classifier_with_phases_and_a_best_copy():
    def train(model, optimizer, scheduler, loaders):
        best, best_accuracy, history = None, -1, []
        for _ in range(3):
            for phase, loader in loaders.items():
                model.train(phase == "train")
                total = correct = 0
                for x, y in loader:
                    with torch.set_grad_enabled(phase == "train"):
                        output = model(x)
                        loss = F.cross_entropy(output, y)
                        if phase == "train":
                            descend(optimizer, loss)
                    total += loss.item() * len(x)
                    correct += (output.argmax(1) == y).sum().item()
                history.append((total / len(loader.dataset), correct / len(loader.dataset)))
            scheduler.step()
            if history[-1][1] > best_accuracy:
                best, best_accuracy = copy.deepcopy(model.state_dict()), history[-1][1]
        model.load_state_dict(best)
        return model, best, history

    model = ConvNet()
    optimizer = sgd(model)
    loaders = {"train": batches(shape=(2, 6, 6)), "val": batches(11, shape=(2, 6, 6))}
    return train, model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), loaders


def gan():
    def train(maker, critic, for_maker, for_critic, loader):
        losses = []
        for real, _ in loader:
            fake = maker(torch.randn(len(real), 5, 1, 1))
            ones = torch.ones(len(real))
            loss = F.binary_cross_entropy(critic(real).view(-1), ones)
            loss = loss + F.binary_cross_entropy(critic(fake.detach()).view(-1), 1 - ones)
            losses.append(descend(for_critic, loss))
            losses.append(descend(for_maker, F.binary_cross_entropy(critic(fake).view(-1), ones)))
        return losses

    maker = nn.Sequential(
        nn.ConvTranspose2d(5, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(True),
        nn.ConvTranspose2d(4, 2, 4),
    )
    critic = nn.Sequential(
        nn.utils.spectral_norm(nn.Conv2d(2, 4, 4, bias=False)),
        nn.BatchNorm2d(4),
        nn.LeakyReLU(0.2, True),
        nn.Conv2d(4, 1, 3),
        nn.Sigmoid(),
    )
    return train, maker, critic, adam(maker), adam(critic), batches(shape=(2, 6, 6))


def gradient_penalty_through_batchnorm():
    def train(critic, optimizer, loader):
        for x, _ in loader:
            x = (x * torch.rand(len(x), 1)).requires_grad_()
            score = critic(x)
            (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
            descend(optimizer, score.mean() + (slope.norm(dim=1) - 1).square().mean())
        return slope.detach(), x.grad

    critic = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))
    return train, critic, sgd(critic), batches()


class _VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(6, 4), nn.Linear(2, 6)

    def forward(self, x):
        mean, log_variance = self.encoder(x.view(-1, 6)).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(code), mean, log_variance


def vae_with_a_sum_loss():
    def train(model, optimizer, loader):
        total = 0
        for x, _ in loader:
            rebuilt, mean, log_variance = model(x)
            divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
            total += descend(optimizer, F.mse_loss(rebuilt, x, reduction="sum") + divergence)
        with torch.no_grad():
            return total / len(loader.dataset), model.decoder(torch.randn(7, 2))

    model = _VAE()
    return train, model, adam(model), batches()


class _WordModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Embedding(11, 5), nn.Dropout(0.3)
        self.lstm, self.out = nn.LSTM(5, 5, 2, dropout=0.3), nn.Linear(5, 11)
        self.out.weight = self.embed.weight

    def forward(self, words, hidden):
        output, hidden = self.lstm(self.drop(self.embed(words)), hidden)
        return F.log_softmax(self.out(self.drop(output)).view(-1, 11), dim=1), hidden


def sequence_first_lstm_that_carries_its_state():
    def train(model, text):
        hidden = (torch.zeros(2, 7, 5), torch.zeros(2, 7, 5))
        for start in range(0, len(text) - 1, 4):
            targets = text[start + 1 : start + 5]
            model.zero_grad()
            hidden = tuple(part.detach() for part in hidden)
            output, hidden = model(text[start : start + len(targets)], hidden)
            F.nll_loss(output, targets.reshape(-1)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            for parameter in model.parameters():
                parameter.data.add_(parameter.grad, alpha=-2)
        return [part.detach() for part in hidden]

    return train, _WordModel(), torch.randint(11, (22, 7))


def contrastive_with_in_batch_negatives():
    def train(model, temperature, optimizer, loader):
        for x, _ in loader:
            first, second = (F.normalize(model(x + torch.randn_like(x) / 9)) for _ in range(2))
            scores = first @ second.T * temperature.exp()
            descend(optimizer, F.cross_entropy(scores, torch.arange(len(x))))

    model, temperature = mlp(), nn.Parameter(torch.tensor(0.5))
    return train, model, temperature, torch.optim.SGD([temperature, *model.parameters()]), batches()


def distillation_from_a_frozen_teacher():
    def train(student, teacher, optimizer, loader):
        teacher.eval()
        for x, y in loader:
            with torch.no_grad():
                soft = F.softmax(teacher(x) / 2, 1)
            logits = student(x)
            loss = F.kl_div(F.log_softmax(logits / 2, 1), soft, reduction="batchmean")
            descend(optimizer, loss + F.cross_entropy(logits, y))

    student = mlp()
    return train, student, mlp().requires_grad_(False), sgd(student), batches()


def _padded_text(count, width):
    ids = torch.randint(3, 30, (count, width))
    mask = (torch.arange(width) < torch.randint(2, width + 1, (count, 1))).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def _fine_tune(model, optimizer, loader):
    model.train()
    return [descend(optimizer, model(**batch).loss) for batch in loader]


def hugging_face_masked_model_with_padded_labels():
    transformers = pytest.importorskip("transformers")  # it does not load under Wine
    config = transformers.DistilBertConfig(
        vocab_size=30, n_layers=1, n_heads=2, dim=8, hidden_dim=16
    )
    model = transformers.DistilBertForMaskedLM(config)
    loader = [_padded_text(7, width) for width in (6, 9, 5, 7, 6)]
    for batch in loader:
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return _fine_tune, model, adam(model), [transformers.BatchEncoding(b) for b in loader]


def hugging_face_decoder_that_picks_each_last_token():
    transformers = pytest.importorskip("transformers")  # it does not load under Wine
    config = transformers.GPT2Config(
        vocab_size=30, n_positions=16, n_embd=8, n_layer=1, n_head=2, pad_token_id=0
    )
    model = transformers.GPT2ForSequenceClassification(config)
    loader = [_padded_text(7, 6) | {"labels": torch.randint(2, (7,))} for _ in range(3)]
    return _fine_tune, model, adam(model), loader


class _Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(6, 2, 12, dropout=0.2, batch_first=True)
        self.start = nn.Parameter(torch.randn(1, 1, 6))
        self.layers, self.out = nn.TransformerEncoder(layer, 2), nn.Linear(6, 3)

    def forward(self, x):
        x = torch.cat([self.start.expand(len(x), -1, -1), x], 1)
        return self.out(self.layers(x)[:, 0])


def transformer_encoder_with_dropout():
    def train(fit, model, optimizer, loader):
        losses = fit(model, optimizer, loader)
        with torch.inference_mode():
            return losses, [model.eval()(x) for x, _ in loader]

    return train, *classify(_Encoder(), batches(shape=(4, 6)))


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


class _Adversarial(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.out = nn.Linear(6, 5), nn.Linear(5, 5), nn.Linear(5, 3)

    def forward(self, x):
        x = checkpoint(self.second, self.first(x).tanh(), use_reentrant=True)
        x = checkpoint(self.second, x.tanh(), use_reentrant=False)
        return self.out(_Reverse.apply(x))


def gradient_reversal_and_checkpointing():
    return classify(_Adversarial())


def meta_learning_that_differentiates_a_gradient():
    def train(model, optimizer, loader):
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
            descend(optimizer, loss + sum(grad.square().sum() for grad in grads))

    model = mlp()
    return train, model, sgd(model), batches()
