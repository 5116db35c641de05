"""Things that people do inside a loop."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

import nano_accel
from zoo.parts import ConvNet, adam, batches, classify, descend, fit, mlp, sgd


def predictions_for_seven_samples():
    def evaluate(model, loader, predictions):
        model.eval()
        with torch.no_grad():
            for x, _ in loader:
                predictions += model(x).numpy().tolist()

    return evaluate, mlp(), batches(7, 4, shuffle=False), []


def last_batch_of_one_with_batchnorm():
    return classify(ConvNet(), batches(17, shape=(2, 6, 6)))


def class_weights_ignored_labels_and_a_weight_penalty():
    def train(model, criterion, optimizer, loader):
        for x, y in loader:
            penalty = sum(parameter.abs().sum() for parameter in model.parameters())
            descend(optimizer, criterion(model(x), y) + penalty / 100)

    model = mlp()
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]), ignore_index=1)
    return train, model, criterion, sgd(model), batches()


class _WithLosses(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.calls = mlp(), 0
        self.register_buffer("weights", torch.tensor([1.0, 2.0, 5.0]))

    def forward(self, x, y):
        assert not x.isnan().any()
        self.calls += 1
        logits = self.body(x / x.abs().max())
        self.balance = logits.softmax(1).mean(0).square().sum().item()
        loss = F.cross_entropy(logits, y, self.weights, ignore_index=0, label_smoothing=0.1)
        loss = loss + F.mse_loss(logits, x[:, :3]) + F.l1_loss(logits, x[:, 3:], reduction="sum")
        return {"loss": loss / 9 + logits.square().sum(1).sum() / 99, "logits": logits}


def losses_and_counters_inside_the_model():
    def train(model, optimizer, loader):
        return [descend(optimizer, model(x, y)["loss"]) for x, y in loader]

    model = _WithLosses()
    return train, model, sgd(model), batches()


def early_stop_and_a_skipped_nan_batch():
    def train(model, optimizer, loader, validation):
        best, skipped = torch.inf, 0
        for epoch in range(30):
            for x, y in loader:
                loss = F.cross_entropy(model(x), y)
                if loss.isnan():
                    skipped += 1
                    continue
                descend(optimizer, loss)
            with torch.no_grad():
                loss = sum(F.cross_entropy(model(x), y) for x, y in validation)
            if loss > best:
                return epoch, skipped
            best = loss

    model, loader = mlp(), batches()
    loader.dataset.tensors[0][5, 0] = torch.nan
    return train, model, sgd(model), loader, batches(9)


def clipping_after_halves_that_cancel():
    def train(model, optimizer, x):
        model(x).mean().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        return norm

    model = nn.Linear(1, 1, bias=False)
    return train, model, sgd(model), torch.tensor([[10.0]] * 3 + [[-8.0]] * 3)


def hooks_that_clip_gradients():
    function, model, *rest = classify(mlp())
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
    return function, model, *rest


def accumulation_with_and_without_no_sync():
    def train(model, optimizer, loader):
        norms = []
        for step, (x, y) in enumerate([*loader, *loader]):
            loss = F.cross_entropy(model(x), y) / 3
            if step % 3 == 2:
                loss.backward()
            else:
                with nano_accel.no_sync():
                    loss.backward()
            if step == 3:
                norms.append(model[0].weight.grad.norm())
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
        return norms

    model = mlp()
    return train, model, sgd(model), batches()


class _Parts(nn.Module):
    config = {"width": 5}

    def __init__(self):
        super().__init__()
        self.encoder, self.head, self.unused = nn.Linear(6, 5), nn.Linear(5, 3), nn.Linear(2, 2)

    def encode(self, x):
        return self.encoder(x).tanh()

    def forward(self, x):
        return self.head(self.encode(x))


def unused_frozen_and_unfrozen_parameters():
    def train(model, optimizer, loader):
        model.encoder.requires_grad_(False)
        fit(model, optimizer, loader)
        model.encoder.weight.requires_grad_(True)
        fit(model, optimizer, loader)

    return train, *classify(_Parts())[1:]


def only_methods_and_submodules_are_called():
    def train(model, optimizer, loader):
        assert isinstance(model, _Parts)
        for x, y in loader:
            descend(optimizer, F.cross_entropy(model.head(model.encode(x)), y))
        return model.config["width"]

    return train, *classify(_Parts())[1:]


def lbfgs_with_a_closure():
    def train(model, optimizer, x, y):
        def closure():
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(2)]

    model = nn.Linear(6, 2)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.5, max_iter=3)
    return train, model, optimizer, torch.randn(13, 6), torch.randn(13, 2)


def sparse_adam():
    model = nn.Sequential(nn.Embedding(40, 3, sparse=True), nn.Flatten())
    loader = [(torch.randint(40, (7, 2)), torch.randint(6, (7,))) for _ in range(3)]
    return fit, model, torch.optim.SparseAdam(model.parameters(), 0.1), loader


def schedulers_passed_in_and_made_inside():
    def train(model, optimizer, plateau, loader):
        cycle, rates = lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=3 * len(loader)), []
        for _ in range(3):
            for x, y in loader:
                loss = descend(optimizer, F.cross_entropy(model(x), y))
                cycle.step()
                rates.append(optimizer.param_groups[0]["lr"])
            plateau.step(loss)
        return rates

    model = mlp()
    optimizer = sgd(model)
    return train, model, optimizer, lr_scheduler.ReduceLROnPlateau(optimizer, patience=0), batches()


def moving_average_copy_loaded_back():
    def train(model, optimizer, loader):
        average = copy.deepcopy(model).requires_grad_(False)
        for x, y in loader:
            descend(optimizer, F.cross_entropy(model(x), y) + F.mse_loss(model(x), average(x)))
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.3)
        model.load_state_dict(average.state_dict())
        return average

    return train, *classify(mlp())[1:]


def a_model_and_an_optimizer_that_grow():
    def train(model, optimizer, loader):
        fit(model, optimizer, loader)
        saved = copy.deepcopy(optimizer.state_dict())
        fit(model, optimizer, loader)
        optimizer.load_state_dict(saved)
        model.append(nn.Linear(3, 3))
        optimizer.add_param_group({"params": model[-1].parameters(), "lr": 0.03})
        return fit(model, optimizer, loader)

    model = mlp()
    return train, model, adam(model), batches()


def lazy_modules():
    return classify(nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(3)))


def parameters_that_share_storage():
    def train(model, optimizer, loader, flat):
        return fit(model, optimizer, loader)

    model, flat = nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 3)), torch.randn(27)
    model[0].weight.data, model[1].weight.data = flat[:18].view(3, 6), flat[18:].view(3, 3)
    return train, model, sgd(model), batches(), flat


class _Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.context = nn.Linear(6, 3), None

    def forward(self, x, style):
        return self.out(x) * style + self.context


def one_model_feeds_another_through_an_attribute():
    def train(first, second, optimizer, loader):
        for x, y in loader:
            second.context = first(x).mean(0)
            descend(optimizer, F.cross_entropy(second(x, first(x)[:1]), y))
        second.context = None

    first, second = mlp(), _Conditioned()
    return train, first, second, sgd(first, second), batches()


def validation_on_the_main_worker_alone():
    def train(model, optimizer, loader, scores):
        for _ in range(2):
            fit(model, optimizer, loader)
            if nano_accel.is_main():
                with nano_accel.local(), torch.no_grad():
                    scores += [model(x).sum().item() for x, _ in loader]

    return train, *classify(mlp())[1:], []


class _Stop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


class _Probed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.probe = ConvNet(), nn.LayerNorm(3), nn.Linear(3, 3)

    def forward(self, x):
        return self.probe(_Stop.apply(F.gelu(self.norm(self.body(x)))))


def a_function_that_stops_the_gradient_with_none():
    def train(model, optimizer, loader):
        for x, y in loader:
            descend(optimizer, F.cross_entropy(model(x), y))
        return [each.grad is None for each in model.parameters()]

    model = _Probed()
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.5)
    return train, model, optimizer, batches(shape=(2, 6, 6))
