"""A model that works in float32 works under `precision="bf16"` and `precision=16`."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical
from torch.utils.checkpoint import checkpoint

from nano_accel import accelerate

pytestmark = [
    pytest.mark.filterwarnings("ignore:This CPU has no native"),
    pytest.mark.filterwarnings(
        "ignore:The PyTorch API of nested", "ignore:Sparse", "ignore:Support for mism"
    ),
    pytest.mark.parametrize("precision", ["bf16", 16]),
]
LOW = {"bf16": torch.bfloat16, 16: torch.float16}
ROWS = torch.tensor([0, 2, 2, 5, 1, 7, 0, 3])
ORDER = torch.tensor([3, 0, 1, 2, 7, 6, 4, 5])
MASK = (torch.arange(64).view(8, 8) % 3 == 0) | (torch.arange(8)[:, None] == 4)
CALLS = []


class Around(nn.Module):
    """`middle(self, h, x)` gets a product `h`, which is lowered, and the float32 input `x`."""

    def __init__(self, middle):
        super().__init__()
        self.middle, self.first, self.last = middle, nn.Linear(8, 8), nn.Linear(8, 2)
        self.weight = nn.Parameter(torch.randn(8, 8))
        self.lstm, self.gru, self.cell = nn.LSTM(8, 8), nn.GRU(8, 8), nn.LSTMCell(8, 8)
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.25)
        self.memory = nn.Buffer(torch.zeros(8, 8))

    def forward(self, x):
        return self.last(self.middle(self, self.first(x), x))


class OwnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.numpy() * np.cos(ctx.saved_tensors[0].detach().numpy()))


@torch.library.custom_op("low_precision_tests::doubled", mutates_args=("x",))
def doubled(x: torch.Tensor) -> None:
    CALLS.append("doubled")
    if x.dtype is not torch.float32:
        raise RuntimeError("only float32")
    x.mul_(2)


def written(write):
    """The result is read from the tensor that was written to, through an earlier view."""

    def middle(model, h, x):
        target = h.clone()
        view = target[:]
        write(target, x)
        return view

    return middle


def into_out(model, h, x):
    out = h.new_empty(0)
    assert torch.mm(x, model.weight.detach(), out=out) is out
    return h + out


def into_buffer(model, h, x):
    model.memory.index_add_(0, ROWS, h.detach())
    return h + model.memory


def through_numpy(model, h, x):
    own = h.detach().clone()
    array = own.numpy()
    array[0] = 1
    own.mul_(2)
    array[1] += array[0]
    np.asarray(own)[2] = 3
    return h + own + torch.from_numpy(np.linalg.qr(array)[1][:1, :1]).abs()


def by_custom_operator(model, h, x):
    own, before = h.detach().clone(), len(CALLS)
    doubled(own)
    assert len(CALLS) == before + 1
    return h + own


def with_gradient_hook(model, h, x):
    if h.requires_grad:
        h.register_hook(lambda grad: grad @ model.weight.detach())
    return h


def with_inner_gradient(model, h, x):
    with torch.enable_grad():
        own = h if h.requires_grad else h.clone().requires_grad_()
        energy = torch.linalg.solve(own + 6 * torch.eye(8), x).square().sum()
        return torch.autograd.grad(energy, own, create_graph=True)[0]


def without_autocast(model, h, x):
    with torch.autocast("cpu", enabled=False):
        return F.linear(h, model.weight)


def sparse(layout):
    return lambda m, h, x: torch.sparse.mm((m.weight * MASK).to_sparse(layout=layout), h)


def checkpointed(reentrant):
    def part(h, x):
        return torch.fft.rfft2(x.index_add(0, ROWS, h)).real.mean() + h.lerp(x, 0.5)

    return lambda m, h, x: checkpoint(part, h, x, use_reentrant=reentrant)


MIDDLES = {
    "index_add_": lambda m, h, x: torch.zeros_like(h).index_add_(0, ROWS, h * x),
    "index_add_ to float32": lambda m, h, x: torch.zeros(8, 8).index_add_(0, ROWS, h),
    "index_add_ to a buffer": into_buffer,
    "scatter": lambda m, h, x: x.scatter(0, ORDER.expand(8, 8).T, h),
    "scatter_add_": written(lambda h, x: h.scatter_add_(0, ROWS.expand(8, 8).T, x)),
    "index_put": written(lambda h, x: h.__setitem__(ORDER[:3], x[:3])),
    "masked_scatter_": written(lambda h, x: h.masked_scatter_(MASK, x)),
    "lerp": lambda m, h, x: torch.lerp(h, x, m.weight.sigmoid()),
    "lerp_": written(lambda h, x: h.lerp_(x, 0.25)),
    "out": into_out,
    "large mask": lambda m, h, x: h.masked_fill(MASK, -1e9).softmax(1),
    "lowest mask": lambda m, h, x: h.masked_fill_(MASK, torch.finfo(torch.float32).min).softmax(1),
    "large constant": lambda m, h, x: h + torch.full((8, 8), -1e9, dtype=h.dtype).sigmoid(),
    "large bound": lambda m, h, x: h.clamp(-1e6, 1e6),
    "large choice": lambda m, h, x: torch.where(MASK.triu(1), -1e9, h).softmax(1),
    "LSTM's state": lambda m, h, x: m.lstm(x, (h[:1], x[:1]))[0],
    "GRU's state": lambda m, h, x: m.gru(h, x[:1])[0],
    "cell's state": lambda m, h, x: m.cell(h, (x, h))[0],
    "attention's mask": lambda m, h, x: m.attention(h, x, x, attn_mask=x, key_padding_mask=h[0])[0],
    "fft": lambda m, h, x: torch.fft.irfft(torch.fft.rfft(h) * x[:, :5]),
    "dct": lambda m, h, x: torch.fft.fftshift(torch.fft.fft2(h)).abs(),
    "complex": lambda m, h, x: torch.view_as_real(
        torch.view_as_complex(h.view(8, 4, 2)).exp() @ torch.complex(h[:4, :4], h[4:, 4:])
    ).flatten(1),
    "imaginary unit": lambda m, h, x: torch.exp(1j * h).real,
    "linalg": lambda m, h, x: torch.linalg.inv(h + 6 * torch.eye(8, dtype=h.dtype)),
    "pinv": lambda m, h, x: torch.linalg.pinv(h + 6 * torch.eye(8)),
    "pdist": lambda m, h, x: h * F.pdist(h).mean(),
    "addr": lambda m, h, x: torch.addr(x, h[0], h[1]),
    "bias without weight": lambda m, h, x: F.layer_norm(h, (8,), None, m.weight[0]),
    "lowered weight": lambda m, h, x: F.layer_norm(x, (8,), h[0], h[1]),
    "BCE": lambda m, h, x: F.binary_cross_entropy(h.sigmoid(), x.sigmoid(), reduction="none"),
    "COO": sparse(torch.sparse_coo),
    "CSR": sparse(torch.sparse_csr),
    "fixed CSR": lambda m, h, x: (x * MASK).to_sparse_csr() @ h,
    "bits": lambda m, h, x: h * (h.detach().view(torch.int32) < 0),
    "noise": lambda m, h, x: h + torch.randn_like(h) + h.new_empty(8, 8).normal_(),
    "distribution": lambda m, h, x: Categorical((h[:, None] * x * 4).softmax(2)[..., :3]).entropy(),
    "numpy": through_numpy,
    "custom operator": by_custom_operator,
    "custom backward": lambda m, h, x: OwnProduct.apply(h, m.weight),
    "custom function in NumPy": lambda m, h, x: NumpySine.apply(h),
    "gradient hook": with_gradient_hook,
    "gradient inside": with_inner_gradient,
    "autocast turned off": without_autocast,
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
}


def train_and_validate(model, x):
    output = model(x)
    # Small, so that no gradient overflows under the first loss scale.
    (output.sin().mean() / 1024).backward()
    with torch.no_grad():
        validated = model.eval()(x)
    grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return output.detach(), validated, torch.cat(grads), *model.buffers()


def assert_near(plain, lowered, limit=0.05):
    for theirs, ours in zip(plain, lowered, strict=True):
        assert ours.dtype is theirs.dtype
        assert (ours - theirs).norm() <= limit * theirs.norm()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad", "ignore:ComplexHalf")
@pytest.mark.parametrize("name", MIDDLES)
@pytest.mark.parametrize("processes", [1, 2])
def test_what_works_in_float32_works_lowered(both, name, precision, processes):
    torch.manual_seed(0)
    flags = {"precision": precision, "num_processes": processes, "disable": "tuning"}
    assert_near(*both(train_and_validate, Around(MIDDLES[name]), torch.randn(8, 8), **flags))


@pytest.mark.parametrize("name", ["scatter_add_", "index_put", "out", "numpy", "lowest mask"])
def test_a_write_reaches_its_tensor_in_inference_mode(both, name, precision):
    def infer(model, x):
        with torch.inference_mode():
            return [model(x)]

    torch.manual_seed(0)
    assert_near(*both(infer, Around(MIDDLES[name]), torch.randn(8, 8), precision=precision))


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("padding", ["right", "left", None])
@pytest.mark.parametrize("part", ["encoder", "layer"])
def test_an_encoder_is_validated_as_in_plain(both, precision, processes, padding, part):
    def validate(model, x, mask):
        with torch.no_grad():
            return [model(x, src_key_padding_mask=mask) for _ in range(3)]

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = (nn.TransformerEncoder(layer, 2) if part == "encoder" else layer).eval()
    right = torch.arange(6) >= torch.tensor([[6], [2], [4], [1]])
    mask = {"right": right, "left": right.flip(1), None: None}[padding]
    flags = {"precision": precision, "num_processes": processes, "disable": "tuning"}
    assert_near(*both(validate, model, torch.randn(4, 6, 16), mask, **flags))


def test_the_layers_around_a_refusal_stay_lowered_and_forward_runs_once(precision):
    seen = []

    def middle(model, h, x):
        seen.append(h.dtype)
        return h.lerp(x, 0.5)

    model = Around(middle)
    model.last.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    accelerate(lambda: model(torch.randn(8, 8)), precision=precision)()
    assert seen == [LOW[precision]] * 2


def test_a_function_that_fails_after_a_draw_draws_once(both, precision):
    def middle(model, h, x):
        # Only the last product, after the dropout, has mixed operands.
        own = model.attention.in_proj_weight.to(h.dtype), None, None, None, False
        with torch.autocast("cpu", enabled=False):
            return F.multi_head_attention_forward(h, h, h, 8, 2, *own, 0.5, model.weight, None)[0]

    torch.manual_seed(0)
    assert_near(*both(train_and_validate, Around(middle), torch.randn(8, 8), precision=precision))


MISTAKES = {
    "shapes": lambda m, h, x: h.index_add_(0, ROWS[:3], x),
    "index": lambda m, h, x: h.index_add_(0, ROWS + 1, x),
    "float64": lambda m, h, x: h.lerp(x.double(), 0.5),
    "view": lambda m, h, x: h[:, :4].view(-1),
    "overlap": lambda m, h, x: h.add_(h.T),
    "expanded": lambda m, h, x: h[:1].expand(8, 8).lerp_(x, 0.5),
    "leaf": lambda m, h, x: h.detach().requires_grad_().lerp_(x, 0.5),
    "numpy with a gradient": lambda m, h, x: h.numpy(),
    "probabilities": lambda m, h, x: Categorical(h, validate_args=True).entropy(),
    "changed before backward": lambda m, h, x: h.exp().lerp_(x, 0.5),
}


@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.parametrize("processes", [1, 2])
def test_a_real_mistake_raises_pytorchs_error(name, precision, processes):
    flags, errors = {"precision": precision, "num_processes": processes, "disable": "tuning"}, []
    for function in train_and_validate, accelerate(train_and_validate, **flags):
        torch.manual_seed(0)
        with pytest.raises((RuntimeError, IndexError, ValueError)) as caught:
            function(Around(MISTAKES[name]), torch.randn(8, 8))
        errors.append((caught.type, str(caught.value)[:60]))
    assert errors[0] == errors[1]


def keep(model, h, x):
    model.kept = h
    return h


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("way", ["attribute", "hook"])
def test_the_loop_can_use_an_activation_that_the_model_keeps(both, precision, processes, way):
    def train(model, x):
        taken, found = [], []
        if way == "hook":
            model.first.register_forward_hook(lambda module, args, output: taken.append(output))
        for _ in range(2):
            output = model(x)
            h = taken.pop() if way == "hook" else model.kept
            extra = F.huber_loss(h, x) + F.binary_cross_entropy((h @ x).sigmoid(), x.sigmoid())
            ((output.mean() + extra) / 1024).backward()
            found += [torch.from_numpy(h.detach().numpy()), model.first.weight.grad.clone()]
        return found

    torch.manual_seed(0)
    model = Around(keep if way == "attribute" else lambda m, h, x: h)
    flags = {"precision": precision, "num_processes": processes, "disable": "tuning"}
    assert_near(*both(train, model, torch.randn(8, 8), **flags))
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_recurrent_state_that_the_model_keeps_works_in_a_later_plain_call(precision):
    def middle(model, h, x):
        h = model.first(h + model.first(model.state)).tanh()
        model.state = h.detach()
        return h

    model, x = Around(middle), torch.randn(8, 8)
    model.state = torch.zeros(8, 8)
    plain = copy.deepcopy(model)
    accelerate(lambda: [model(x).sum().backward() for _ in range(2)], precision=precision)()
    assert_near([[plain(x) for _ in range(3)][-1]], [model(x)])


def test_the_loop_of_an_ordinary_model_is_not_intercepted(precision, every_pass_applies):
    @accelerate(precision=precision)
    def train(model, x):
        model(x).sum().backward()
        output = model(x)
        return torch.overrides.has_torch_function((output,))

    convolutional = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
    assert not train(convolutional, torch.randn(2, 16, 8, 8))
    assert not train(nn.TransformerEncoderLayer(16, 2, 32), torch.randn(4, 6, 16))


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return x.index_add(0, torch.arange(8) // 2, self.layer(x)).lerp(self.layer(x), 0.5)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("kind", ["scripted", "compiled"])
def test_a_model_with_a_scripted_or_compiled_layer_works_lowered(precision, kind):
    torch.manual_seed(0)
    plain, x = nn.Sequential(Mixing(), Mixing()), torch.randn(8, 8)
    model = copy.deepcopy(plain)
    is_scripted = kind == "scripted"
    model[1] = (
        torch.jit.script(model[1]) if is_scripted else torch.compile(model[1], backend="eager")
    )
    lowered = accelerate(train_and_validate, precision=precision)(model, x)
    assert_near(train_and_validate(plain, x), lowered)
