"""Makes one call inside a model, on operands that the graph has recorded, and notes all of it."""

import copy
import dataclasses
import functools
import itertools
import math
import random
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nano_accel.system import pytree

# Kinks, bounds and ties.
_EDGES = -6, -3, -1, -0.5, 0, 0, 0.1, 1, 1, 3, 6
# For exact quotients. Modules get none, since a deep one would only magnify its rounding.
_MULTIPLES = 41, 82, 41 * 7


def _in_order(x, source, destination):
    return x.movedim(source, destination).contiguous().movedim(destination, source)


def _convolved(x):
    """The same values and strides, but an engine may have put the channels last."""
    ones = torch.ones(x.shape[1], *[1] * (x.dim() - 1), dtype=x.dtype)
    return (F.conv1d, F.conv2d)[x.dim() - 3](x, ones, groups=len(ones))


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: _in_order(x, -1, -2) if x.dim() > 1 else x,
    "channels last": lambda x: _in_order(x, 1, -1) if x.dim() > 1 else x,
    "batch last": lambda x: _in_order(x, 0, -1) if x.dim() > 1 else x,
    "with gaps": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]] if x.dim() else x,
    "convolved": lambda x: _convolved(x) if x.dim() in (3, 4) else x,
}


@dataclasses.dataclass(frozen=True)
class Setting:
    layout: str = "contiguous"
    # "given", "edges", or "infinite" for edges with a NaN and infinities in the first operand.
    values: str = "given"
    # "held" returns the operands and the result, "changed" then writes to the result before
    # backward, "fused" returns only what follows it, and "inferred" does so without gradients.
    use: str = "held"
    # The operands from this one on are contiguous.
    relaid: int = 3

    @classmethod
    def drawn(cls, seed, layouts):
        choose = random.Random(seed).choice
        values = choose(["given", "edges", "edges", "infinite"])
        use = choose(["held", "changed", "fused", "fused", "inferred"])
        return cls(choose(layouts), values, use, choose([1, 3]))


@dataclasses.dataclass
class Outcome:
    # Whatever must be equal: errors, strides, dtypes, aliases and the next random number.
    facts: dict = dataclasses.field(default_factory=dict)
    values: dict = dataclasses.field(default_factory=dict)
    gradients: dict = dataclasses.field(default_factory=dict)
    # Whether nothing had been computed when the call returned.
    was_recorded: bool = False


class _Model(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward, self.filters = forward, nn.Parameter(torch.ones(1, 1, 1, 1))


def outcome_of(sample, setting, report=None, dtype=torch.float32):
    """`report` is that of the accelerated block around this, if there is one."""
    found, function, edges = Outcome(), sample.function, _EDGES + _MULTIPLES
    if isinstance(function, nn.Module):
        function, edges = copy.deepcopy(function), _EDGES
        function = function.double() if dtype is torch.float64 else function
    torch.default_generator.manual_seed(1)  # much faster than seeding every device
    given = _map_numbered(functools.partial(_leaf, setting, edges, dtype), sample[1:])
    with warnings.catch_warnings(), torch.set_grad_enabled(setting.use != "inferred"):
        warnings.filterwarnings("ignore", "(?!A nano_accel)")
        returned = _Model(functools.partial(_forward, function, setting, report, found))(given)
    tensors = pytree.tensors(returned)
    found.facts["returned"] = [*map(_metadata, tensors)]
    found.facts["views"] = [x._base is not None for x in tensors]
    found.facts["aliases"] = [[_relation(a, b) for b in tensors] for a in tensors]
    state = [*function.buffers(), *function.parameters()] if isinstance(function, nn.Module) else []
    leaves = pytree.tensors(given) + state
    found.values = {place: x.detach().clone() for place, x in enumerate(tensors + leaves)}
    _backward(pytree.tensors(returned[0]), setting, found)
    # At a NaN, PyTorch's vector code and its scalar code give different gradients.
    learned = ((place, x) for place, x in enumerate(leaves) if x.grad is not None)
    found.gradients = {place: x.grad.masked_fill(x.isnan(), 0) for place, x in learned}
    found.facts["with gradients"], found.facts["random"] = [*found.gradients], torch.rand(1).item()
    return found


def _map_numbered(change, tree):
    places = itertools.count()
    return pytree.map_tensors(lambda x: change(next(places), x), tree)


def _leaf(setting, edges, dtype, place, tensor):
    if tensor.dtype is not torch.float32 or tensor.layout is not torch.strided:
        return copy.deepcopy(tensor.detach())  # which keeps an expanded index as it is
    values = tensor.detach()
    if tensor.requires_grad and setting.values != "given":
        is_infinite = setting.values == "infinite" and place == 0
        edges += (math.nan, math.inf, -math.inf) * is_infinite
        values = torch.tensor(edges)[torch.randint(len(edges), tensor.shape)]
    return values.to(dtype, copy=True).requires_grad_(tensor.requires_grad)


def _forward(function, setting, report, found, given):
    def computed():
        return report and report.operators.get("cross_entropy")

    # The report counts this loss once anything is computed.
    before, witness = computed(), F.cross_entropy(torch.ones(1, 2), torch.zeros(1).long())
    args, kwargs = _map_numbered(functools.partial(_fed, setting), given)
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        found.facts["error"] = type(error), str(error)
        return (), witness
    found.was_recorded = computed() == before
    found.facts["type"] = isinstance(result, Tensor) or type(result)
    found.facts["result"] = [*map(_metadata, pytree.tensors(result))]
    if setting.use in ("held", "changed"):
        return result, args, kwargs, witness
    return [x * 0.5 if x.is_floating_point() else x for x in pytree.tensors(result)], witness


def _fed(setting, place, x):
    """A lookup starts a record, with or without gradients."""
    is_usual = x.is_floating_point() and x.numel() and x.layout is torch.strided
    if not (is_usual and (x.requires_grad or place == 0)):
        return x
    x = x.reshape(1, -1)[torch.zeros(1).long()].view(x.shape).clone()
    return LAYOUTS[setting.layout if place < setting.relaid else "contiguous"](x)


def _metadata(x):
    return x.shape, x.layout is torch.strided and x.stride(), x.dtype, x.requires_grad


def _relation(a, b):
    if a is b or not (a.numel() and b.numel() and a.layout is b.layout is torch.strided):
        return a is b and "same"
    is_shared = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    return is_shared and f"{a.storage_offset() - b.storage_offset()} apart"


def _backward(results, setting, found):
    results = [each for each in results if each.requires_grad]
    try:
        if results and setting.use == "changed":
            results[0].mul_(2)
        seeds = [torch.randn(x.shape).to(x.dtype) for x in results]
        torch.autograd.backward(results, seeds)
    except RuntimeError as error:
        found.facts["backward"] = str(error)[:40]
