"""Rows that nothing reads are not computed, and whatever the loop does read has plain's value."""

import gc
import pickle
import warnings
import weakref

import forcing
import pytest
import torch
import torch.nn.functional as F
from models import Language, gradients, padded

from nano_accel import accelerate
from nano_accel.graph.deferred import pending
from nano_accel.graph.remainder import Remainder
from nano_accel.ops import gemm
from nano_accel.system import torch_private


def forward(model, where):
    tokens, labels = padded()
    if where == "inside":
        return model(tokens, labels)
    outputs = model(tokens)
    logits = outputs["logits"][:, :-1].contiguous()
    return outputs | {"loss": F.cross_entropy(logits.view(-1, 30), labels[:, 1:].reshape(-1))}


PLACES = pytest.mark.parametrize("where", ["inside", "outside"])


def test_no_product_runs_on_padding_or_on_an_ignored_label(as_plain, monkeypatch):
    def function(model):
        outputs = forward(model, "inside")
        outputs["loss"].backward()
        return outputs["loss"], gradients(model)

    counts, multiply = [], gemm.multiply
    monkeypatch.setattr(
        gemm,
        "multiply",
        lambda *a: counts.append(a[4].count if a[4:] else len(a[0])) or multiply(*a),
    )
    assert as_plain(function, Language()).uses["skipped_rows"] == 1
    assert counts and max(counts) == 18  # of 30 tokens


CHANGES = {
    "step": lambda model: torch.optim.Adam(model.parameters(), 0.5, eps=0.1).step(),
    "data": lambda model: [each.data.mul_(2) for each in model.parameters()],
    "numpy": lambda model: model.head.weight.detach().numpy().fill(3),
    "loaded": lambda model: model.load_state_dict(Language().state_dict()),
    "cast": lambda model: model.double(),
}


@PLACES
@pytest.mark.parametrize("change", CHANGES)
def test_a_late_read_sees_the_weights_as_they_were(as_plain, where, change):
    def function(model):
        outputs = forward(model, where)
        outputs["loss"].backward()
        CHANGES[change](model)
        kinds.append(pending(outputs["logits"]) is not None)
        return outputs, [*model.parameters()]

    kinds = []
    as_plain(function, Language())
    assert kinds == [False, where == "inside"]


def in_place(logits):
    logits[:, 1:].mul_(2)
    return logits


def assigned_to_data(logits):
    buffer = torch.zeros(1)
    buffer.data = logits
    return buffer


def under_a_default_device(logits):
    with torch.device("cpu"):
        return logits + torch.ones(1)


READS = {
    "type": lambda logits: logits * (type(logits) is torch.Tensor),
    "parameter": lambda logits: logits * (type(torch.nn.Parameter(logits)) is torch.nn.Parameter),
    "assigned to data": assigned_to_data,
    "array": lambda logits: torch.from_numpy(logits.detach().numpy()),
    "list": lambda logits: torch.tensor(logits.tolist()),
    "history": lambda logits: logits * (logits.grad_fn is not None) * (not logits.is_leaf),
    "in place": in_place,
    "copy": lambda logits: pickle.loads(pickle.dumps(logits.detach())),
    "another model": lambda logits: torch.nn.Linear(30, 2)(logits),
    "default device": under_a_default_device,
}


@pytest.mark.parametrize("read", READS)
def test_an_output_with_skipped_rows_is_like_any_tensor(as_plain, read):
    def function(model):
        with torch.device("cpu"):
            outputs = forward(model, "inside")
        found = READS[read](outputs["logits"])
        loss = outputs["loss"] + found.square().mean()
        return found, torch.autograd.grad(loss, [*model.parameters()])

    assert "skipped_rows" in as_plain(function, Language()).uses


def update_by_hand(model):
    with torch.no_grad():
        for each in model.parameters():
            each -= each.grad


def update_in_hooks(model):
    for each in model.parameters():
        each.register_post_accumulate_grad_hook(lambda own: own.data.sub_(1) is None or None)


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("change", [*[*CHANGES][:-1], "by hand", "in hooks"])
def test_weights_keep_their_addresses_while_an_output_waits(as_plain, change, is_mapped, tmp_path):
    def function(model):
        if is_mapped:
            torch.save(model.state_dict(), path := tmp_path / str(len(waited)))
            model.load_state_dict(torch.load(path, mmap=True), assign=True)
        before = [each.data_ptr() for each in model.parameters()]
        if change == "in hooks":
            update_in_hooks(model)
        outputs = forward(model, "inside")
        outputs["loss"].backward()
        (CHANGES | {"by hand": update_by_hand, "in hooks": id})[change](model)
        waited.append(pending(outputs["logits"]) is not None)
        return outputs, [each.data_ptr() for each in model.parameters()] == before

    waited = []
    as_plain(function, Language())
    assert waited == [False, True]


def test_an_encoders_inference_path_is_plains_while_an_output_waits(as_plain):
    def function(model, encoder):
        found, mask = [], torch.arange(4) > torch.tensor([[1], [3]])
        for _ in range(3):
            with torch.no_grad():
                found.append(encoder.eval()(torch.ones(2, 4, 8), src_key_padding_mask=mask))
            found.append(forward(model, "inside"))
        return found

    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    with warnings.catch_warnings(action="ignore"):  # nested tensors are a prototype
        as_plain(function, Language(), torch.nn.TransformerEncoder(layer, 1))


def test_a_weight_that_numpy_already_holds_is_copied(as_plain):
    def function(model):
        array = model.head.weight.detach().numpy()
        outputs = forward(model, "inside")
        array.fill(3)
        return outputs, model.head.weight

    as_plain(function, Language())


@pytest.mark.parametrize("change", ["data", "numpy", "loaded"])
def test_weights_may_change_between_the_model_and_its_loss(as_plain, change):
    def function(model):
        tokens, labels = padded()
        logits = model(tokens)["logits"]
        CHANGES[change](model)
        return F.cross_entropy(logits.view(-1, 30), labels.view(-1)), logits

    as_plain(function, Language())


def test_labels_may_have_the_id_of_an_input_that_has_gone(as_plain):
    def function(model):
        tokens, labels = padded()
        embedded = model.embedding(tokens)
        gone, logits = id(embedded), model(tokens, embedded=embedded)["logits"].view(-1, 30)
        del embedded
        views = [labels.view(-1) for _ in range(2000)]
        return F.cross_entropy(logits, next((x for x in views if id(x) == gone), views[0]))

    for _ in range(5):
        as_plain(function, Language())


@PLACES
@pytest.mark.parametrize("twice", [False, True])
def test_a_skipped_row_may_be_learned_from_after_all(as_plain, where, twice):
    def function(model):
        outputs = forward(model, where)
        loss = outputs["loss"]
        if twice:
            grads = torch.autograd.grad(loss, [*model.parameters()], create_graph=True)
            loss = loss + sum(each.square().sum() for each in grads)
        outputs["hidden"].retain_grad()
        (loss + outputs["logits"].square().mean()).backward()
        return gradients(model), outputs["hidden"].grad

    as_plain(function, Language())


def test_a_step_between_the_model_and_its_loss_raises_as_in_plain():
    def function(model):
        forward(model, "inside")["loss"].backward()
        logits = model(padded()[0])["logits"]
        CHANGES["step"](model)
        logits.sum().backward()

    for each in (function, accelerate(function)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            each(Language())


def test_a_nan_in_the_padding_spreads_as_in_plain(as_plain):
    def function(model):
        tokens, labels = padded()
        embedded = torch.randn(3, 10, 16).masked_fill((tokens == 0)[..., None], torch.nan)
        model(tokens, labels, embedded)["loss"].backward()
        return gradients(model)

    as_plain(function, Language())


def test_a_loop_that_always_reads_or_keeps_its_outputs_soon_computes_them_at_once(
    as_plain, monkeypatch
):
    def function(model, reads):
        kept = []
        for _ in range(24):
            kept.append(forward(model, "inside")["logits"])
            kept[-1] = kept[-1].argmax(-1) if reads else kept[-1]
            assert sum(pending(each) is not None for each in kept) <= 2
        return kept

    made, make = [], Remainder.__init__
    monkeypatch.setattr(Remainder, "__init__", lambda *a: made.append(1) or make(*a))
    for reads in (True, False):
        as_plain(function, Language(), reads)
        assert 0 < len(made) <= 8
        made.clear()


def test_the_call_leaves_ordinary_tensors_and_no_shared_weight():
    model = Language()
    outputs = accelerate(forward)(model, "inside")
    assert not any(map(vars, outputs.values())) and not torch_private.function_modes()
    assert not any(map(torch_private.is_copy_on_write, model.parameters()))


def test_outputs_that_are_dropped_are_freed_without_the_collector():
    @accelerate
    def function(model):
        gc.disable()
        try:
            source = weakref.ref(pending(forward(model, "inside")["logits"]).source)
        finally:
            gc.enable()
        return source(), torch_private.function_modes()

    assert function(Language()) == (None, [])


def test_one_token_of_the_last_layer_is_enough(as_plain):
    class Classifier(Language):
        def forward(self, tokens):
            return super().forward(tokens)["logits"][:, 0].tanh()

    def function(model):
        model(padded()[0]).sum().backward()
        return gradients(model)

    assert as_plain(function, Classifier()).uses["skipped_rows"] == 1


def test_rows_whose_gradient_is_zero_are_skipped_also_without_the_graph(as_plain):
    def function(model):
        model(padded()[0])["hidden"][:, 0].square().sum().backward()
        return gradients(model)

    with forcing.native_calls() as seen:
        as_plain(function, Language(), disable="graph")
    assert "nonzero_rows" in seen
