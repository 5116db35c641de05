"""Places where people keep the model, the optimizer and the loader."""

import dataclasses

import nano_accel
from zoo.parts import batches, fit, mlp, sgd

model = optimizer = loader = best = None


def _train_globals():
    global best
    best = min(fit(model, optimizer, loader))


def in_globals():
    global model, optimizer, loader, best
    model, loader, best = mlp(), batches(), None
    optimizer = sgd(model)

    def train():
        _train_globals()
        return model, optimizer, best

    return (train,)


def in_a_closure():
    model, loader, epochs = mlp(), batches(), 0
    optimizer = sgd(model)

    def train():
        nonlocal epochs
        fit(model, optimizer, loader)
        epochs += 2

    return (train,)


class _Learner:
    def __init__(self):
        self.model, self.loader, self.history = mlp(), batches(), []
        self.optimizer = sgd(self.model)

    def train(self):
        self.history += fit(self.model, self.optimizer, self.loader)
        self.done = True


def on_self():
    return _Learner.train, _Learner()


@dataclasses.dataclass
class _State:
    models: dict
    optimizers: list


def in_dicts_lists_and_dataclasses():
    def train(state, loaders):
        return fit(state.models["net"], state.optimizers[0], loaders["train"][0])

    net = mlp()
    return train, _State({"net": net}, [sgd(net)]), {"train": [batches()]}


def made_inside_and_given_to_setup():
    def train():
        net = mlp()
        net, stepper, data = nano_accel.setup(net, sgd(net), batches())
        return fit(net, stepper, data), net, stepper

    return (train,)
