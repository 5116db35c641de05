"""Puts an algorithm on a model, finds it there, and takes it off."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from nano_accel.errors import ConfigError
from nano_accel.sparse import links, saved, selection
from nano_accel.sparse.loading import DenseLoading
from nano_accel.sparse.masked import ALGORITHM, Masked, unhook
from nano_accel.sparse.masking import Masking

M = TypeVar("M", bound=nn.Module)


def finalize(model: M) -> M:
    """Removes masks and hooks in place, and keeps the zeros. Gives the model back.

    >>> Net().load_state_dict(sparse.finalize(model).state_dict())
    """
    for algorithm in within(model):
        for masked in _detach(algorithm):
            masked.zero()
            masked.remove_mask()
    return model


def within(model: nn.Module) -> list[Any]:
    """The algorithms that the model and its parts carry."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"Expected a model, and got a {type(model).__name__}.")
    return [vars(module)[ALGORITHM] for module in model.modules() if ALGORITHM in vars(module)]


@torch.no_grad()
def attach(algorithm: Masking, *targets: nn.Module | Optimizer) -> list[str]:
    """Gives the warnings."""
    messages: list[str] = []
    models = [target for target in targets if isinstance(target, nn.Module)]
    optimizers = [target for target in targets if isinstance(target, Optimizer)]
    owners = [member._model for member in algorithm._members() if member._model is not None]
    if len({*map(id, models + owners)}) > 1:
        raise ConfigError(
            "An algorithm masks one model, and this one would have two.\n"
            "Make another, or attach it to an nn.ModuleList of the models."
        )
    model = next(iter(models + owners), None)
    held = set() if model is None else set(map(id, model.parameters()))
    for optimizer in optimizers:
        if held.isdisjoint(id(p) for group in optimizer.param_groups for p in group["params"]):
            raise ConfigError(
                f"The {type(optimizer).__name__} was attached without the model that it trains.\n"
                "Call attach(model, optimizer)."
            )
    if models and algorithm._model is not None:
        messages.append("The algorithm is already attached to this model, so nothing changes.")
    elif models:
        _mask(algorithm, models[0], messages)
    for optimizer in optimizers:
        if links.exists(algorithm, optimizer):
            messages.append(
                "The algorithm is already attached to this optimizer, so nothing changes."
            )
        else:
            links.Link(algorithm, optimizer)
            for masked in algorithm._all(optimizer):
                masked.zero(optimizer)
    return messages


def _mask(algorithm: Masking, model: nn.Module, messages: list[str]) -> None:
    members = algorithm._members()
    chosen = selection.select(model, [member._settings for member in members], messages)
    if algorithm._pending is not None:
        saved.check_fit(algorithm._pending, [m.name for own in chosen for m in own], len(members))
    _first_masks(members, chosen, messages)
    for member, layers in zip(members, chosen, strict=True):
        member._model, member._masked = model, tuple(layers)
    taken = {id(masked.parameter) for masked in algorithm._all()}
    for earlier in within(model):
        messages.append(
            f"The model already has a {type(earlier).__name__} attached. The new algorithm takes "
            "its place and the masks that it matches, and starts at step 0. To run several at "
            "once, use sparse.Group."
        )
        optimizers = [link.optimizer for link in links.to(earlier)]
        for masked in _detach(earlier):
            if id(masked.parameter) not in taken:
                masked.remove_mask()
        for optimizer in optimizers:
            links.Link(algorithm, optimizer)
    vars(model)[ALGORITHM] = algorithm
    algorithm._model, algorithm._loading = model, DenseLoading(algorithm, model)
    for masked in algorithm._all():
        masked.zero()
        masked.hook(masked.parameter)
    if algorithm._pending is not None:
        saved.restore(algorithm, algorithm._pending)
        algorithm._pending = None
    for member in members:
        for masked in member.masked():
            member._prepare(masked)
        member._report(member.masked())


def _first_masks(
    members: Sequence[Masking], chosen: list[list[Masked]], messages: list[str]
) -> None:
    """No weight is changed here, so an `init_method` that fails leaves the model as it was."""
    every = [
        each for layers in chosen for masked in layers for each in (masked, masked.bias) if each
    ]
    new = [masked for masked in every if not masked.has_mask()]
    # A copy, so that dropout and shuffling stay those of the dense run.
    peek = torch.Generator().set_state(torch.get_rng_state())
    try:
        for masked in every:
            masked.add_mask()
        for member, layers in zip(members, chosen, strict=True):
            seed = member._settings.seed
            drawn = int(torch.randint(2**62, (), generator=peek, device="cpu"))
            member._seed, member._draws = drawn if seed is None else seed, 0
            brought = [masked for masked in layers if masked not in new]
            for masked in brought:
                masked.target = masked.actual
            member._aim(brought)
            member._draw([masked for masked in layers if masked in new])
            messages += _surprises(member, layers, brought)
    except BaseException:
        for masked in new:
            if masked.has_mask():
                masked.remove_mask()
        raise


def _surprises(member: Masking, layers: list[Masked], brought: list[Masked]) -> list[str]:
    messages = []
    stuck = [masked.name for masked in brought if not _is_on_target(masked)]
    if stuck and member._settings.updates == (0,):
        messages.append(
            f"The masks of {stuck} are kept, although their sparsity is not the one asked for. "
            'To prune further, use GMP, or sparse.finalize(model) and init_method="topk".'
        )
    drawn = [m for m in layers if m not in brought and member._settings.init_method == "random"]
    pruned = [m.name for m in drawn if m.target and 0.25 < (m.parameter == 0).float().mean() < 1]
    if pruned:
        messages.append(
            f"{pruned} already had many zeros, and got new random masks. To keep an earlier "
            'pruning, load its masks after attaching, or use init_method="from_zeros".'
        )
    return messages


def _is_on_target(masked: Masked) -> bool:
    table = masked.pattern.table(masked.mask)
    return bool(masked.pattern.counts(table, masked.target).sum() == table.count_nonzero())


def _detach(algorithm: Masking) -> list[Masked]:
    layers = algorithm._all()
    for masked in layers:
        unhook(masked.parameter)
    for link in links.to(algorithm):
        link.remove()
    assert algorithm._loading is not None
    algorithm._loading.remove()
    del vars(algorithm._model)[ALGORITHM]
    for each in (algorithm, *algorithm._members()):
        each._model, each._loading, each._masked = None, None, ()
    return layers
