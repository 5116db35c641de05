"""Each test fails when PyTorch changes a private name that torch_private.py relies on."""

import copy
import inspect
import pickle
import weakref
from operator import attrgetter

import pytest
import torch
import torch.nn.functional as F
import torch.utils.flop_counter
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from nano_accel.hooks import patches
from nano_accel.hooks.backward import Request
from nano_accel.system import torch_private
from nano_accel.system.backend_flags import BackendFlags


def ignore(*args):
    return None


def test_the_call_slot_replaces_the_call_and_stays_out_of_copies():
    module = nn.Identity()
    vars(module)[torch_private.CALL_SLOT] = lambda x: "slot"
    assert module(1) == "slot"
    assert copy.deepcopy(module)(1) == 1


def test_own_call_skips_the_slot_and_runs_the_hooks():
    module = nn.Identity()
    module.register_forward_hook(lambda module, args, output: output + 1)
    vars(module)[torch_private.CALL_SLOT] = ignore
    assert torch_private.own_call(module)(1) == 2


def test_backward_and_grad_go_through_the_engine_entry_with_a_requests_fields(monkeypatch):
    requests = []

    def entry(*args, accumulate_grad, **kwargs):
        requests.append(
            Request.of(*args, accumulate_grad=accumulate_grad, **kwargs)._replace(others={})
        )
        return (None,)

    monkeypatch.setattr(f"torch.{torch_private.ENGINE_ENTRY}", entry)
    x = torch.ones((), requires_grad=True)
    y = x * 2
    y.backward(retain_graph=True)
    torch.autograd.grad(y, x, allow_unused=True)
    assert requests == [
        Request((y,), (1,), True, False, (), True, True),
        Request((y,), (1,), False, False, (x,), True, False),
    ]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_and_traced_modules_are_recognised():
    layer = nn.Linear(1, 1)
    assert not torch_private.is_compiled(layer)
    assert torch_private.is_compiled(torch.compile(layer, backend="eager"))
    if hasattr(torch.jit, "trace"):  # gone in torch 2.16
        assert torch_private.is_compiled(torch.jit.trace(layer, torch.ones(1)))


def test_submodules_are_the_modules():
    shared = nn.Linear(1, 1)
    model = nn.Sequential(shared, nn.Sequential(shared, nn.ReLU()))
    model.register_module("absent", None)
    assert sorted(map(id, torch_private.submodules(model))) == sorted(map(id, model.modules()))


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_each_kind_of_module_hook_is_seen(kind):
    module = nn.Identity()
    with getattr(module, f"register_{kind}_hook")(ignore):
        assert torch_private.module_hooks(module) == [ignore]
    assert torch_private.module_hooks(module) == []


def test_a_global_module_hook_is_seen():
    with nn.modules.module.register_module_forward_hook(ignore):
        assert torch_private.has_global_module_hooks()
    assert not torch_private.has_global_module_hooks()


def test_the_tables_of_tensor_hooks_are_live():
    x = torch.ones((), requires_grad=True)
    assert torch_private.tensor_hooks(x) == ({}, {})
    x.register_hook(lambda grad: grad * 2)
    x.register_post_accumulate_grad_hook(lambda x: x.grad.zero_())
    for table in torch_private.tensor_hooks(x):
        assert len(table) == 1
        table.clear()
    x.backward()
    assert x.grad == 1


@pytest.mark.parametrize("kind", ["pre", "post"])
def test_an_optimizers_own_step_hooks_are_seen(kind):
    optimizer = torch.optim.SGD([torch.ones(1)])
    with getattr(optimizer, f"register_step_{kind}_hook")(ignore):
        assert torch_private.has_own_step_hooks(optimizer)
    assert not torch_private.has_own_step_hooks(optimizer)


def test_a_view_has_a_base_and_a_write_through_it_raises_the_version():
    x = torch.ones(2)
    assert torch_private.base_of(x) is None
    assert torch_private.base_of(x[:1]) is x
    x[:1].add_(1)
    assert torch_private.version(x) == 1
    with torch.inference_mode():
        assert torch_private.version(torch.ones(1)) == 0


def test_a_graph_that_saves_a_tensor_is_one_of_its_owners():
    x = torch.ones(2, requires_grad=True) + 1
    y = x.sin()
    assert torch_private.native_owners(x) == 2
    del y
    assert torch_private.native_owners(x) == 1


def contexts_in_which(predicate):
    answers = {}

    def ask(name, x):
        answers[name] = predicate()
        return x.sin()

    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ask("custom", x))

    x = torch.ones(2, requires_grad=True)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            ask(mode.__name__, x)
    Custom.apply(x)
    checkpoint(ask, "checkpoint", x, use_reentrant=False)
    checkpoint(ask, "reentrant", x, use_reentrant=True)
    torch.func.vmap(lambda x: ask("vmap", x))(x)
    if hasattr(torch.jit, "trace"):
        torch.jit.trace(lambda x: ask("trace", x), x, check_trace=False)
    return {name for name, answer in answers.items() if answer}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("predicate", "contexts"),
    [
        (torch_private.in_custom_function, {"custom", "reentrant"}),
        (torch_private.saved_tensors_are_hooked, {"checkpoint"}),
        (torch_private.in_functional_transform, {"vmap", "trace"}),
    ],
)
def test_each_context_is_told_from_the_others(predicate, contexts):
    gone = set() if hasattr(torch.jit, "trace") else {"trace"}
    assert contexts_in_which(predicate) == contexts - gone


def test_step_hooks_can_be_enabled_without_the_constructor():
    class Lazy(torch.optim.Optimizer):
        def step(self):
            return "stepped"

    own = Lazy.step
    torch_private.enable_step_hooks(object.__new__(Lazy))
    assert Lazy.step is not own
    assert inspect.unwrap(Lazy.step) is own


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch lacks oneDNN")
def test_onednn_has_a_linear_layer():
    operands = torch.randn(2, 3, 4), torch.randn(5, 4), torch.randn(5)
    assert torch_private.has_onednn_linear()
    torch.testing.assert_close(torch_private.onednn_linear(*operands), F.linear(*operands))


def test_a_loaders_fetch_can_be_replaced():
    iterator = iter(DataLoader([5, 6, 7], batch_size=2))
    torch_private.replace_fetch(iterator, lambda old: lambda rows: (rows, old(rows).tolist()))
    assert list(iterator) == [([0, 1], [5, 6]), ([2], [7])]


def test_a_loaders_own_iterator_and_its_dataset_are_found():
    loader = DataLoader([5, 6, 7], batch_size=2)
    assert torch_private.batched_dataset(iter(loader)) is loader.dataset
    assert torch_private.batched_dataset(iter(DataLoader([5], batch_size=None))) is None
    assert not torch_private.has_own_iterator(loader)
    loader._get_iterator = lambda: iter("own")
    assert torch_private.has_own_iterator(loader) and list(loader) == list("own")


def test_a_change_to_default_collate_is_seen(monkeypatch):
    assert torch_private.collates_by_stacking()
    table = torch.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(table, tuple, lambda batch, collate_fn_map: "own")
    assert not torch_private.collates_by_stacking()
    assert torch.utils.data.default_collate([(1,)]) == "own"


def test_a_dispatch_mode_sees_operators():
    seen = []

    class Mode(torch_private.DispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **(kwargs or {}))

    x = torch.ones(1)
    with Mode():
        x.mul(x)
    assert seen == [torch.ops.aten.mul.Tensor]


def test_an_operator_declares_what_it_writes():
    assert torch_private.written_arguments(torch.ops.aten.add.out) == [(3, "out")]
    assert torch_private.written_arguments(torch.ops.aten.add.Tensor) == []


def test_own_parameters_leave_out_absent_ones_and_childrens():
    layer = nn.Linear(1, 1, bias=False)
    layer.child = nn.Linear(1, 1)
    assert list(map(id, torch_private.own_parameters(layer))) == [id(layer.weight)]


def test_a_persistent_loader_keeps_its_iterator():
    loader = DataLoader([1], num_workers=1, persistent_workers=True)
    assert iter(loader) is getattr(loader, torch_private.LOADER_ITERATOR)


def test_hook_tables_can_be_moved_to_another_tensor():
    x, y = (torch.ones((), requires_grad=True) for _ in range(2))
    assert torch_private.hook_tables(x) == [None, None]
    x.register_hook(lambda grad: grad * 2)
    torch_private.set_hook_tables(y, torch_private.hook_tables(x))
    y.backward()
    assert y.grad == 2


def test_a_subclass_that_runs_operators_itself_is_recognised():
    class Own(torch.Tensor):
        __torch_dispatch__ = classmethod(ignore)

    assert torch_private.overrides_dispatch(Own)
    assert not torch_private.overrides_dispatch(nn.Parameter)


def test_subclasses_and_modes_can_be_switched_off():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)

    class Mode(torch_private.DispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)

    tensor = torch.ones(2)
    tensor.__class__ = Watched
    with torch_private.without_subclasses():
        assert tensor.sum() == 2
    with Mode(), torch_private.unobserved():
        assert tensor.sum() == 2
    assert seen == []


def test_global_step_hooks_are_seen():
    optimizer = torch.optim.SGD([torch.ones(1)])
    assert not torch_private.has_step_hooks(optimizer)
    with register_optimizer_step_post_hook(print):
        assert torch_private.global_step_hooks() == [print]
        assert torch_private.has_step_hooks(optimizer)


def test_a_function_can_be_opened_to_a_mode():
    class Seeing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    seen, layer, x = [], torch.nn.MultiheadAttention(2, 1), torch.ones(1, 1, 2)
    weights = layer.in_proj_weight, None, None, None, False, 0.0, layer.out_proj.weight, None
    with Seeing():
        torch_private.opened(torch.nn.functional.multi_head_attention_forward)(
            x, x, x, 2, 1, *weights
        )
    assert torch.nn.functional.linear in seen


def test_a_custom_backward_is_told_from_a_hook():
    class Asking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        backward = staticmethod(lambda ctx, grad: seen.append(torch_private.in_custom_backward()))

    seen, y = [], Asking.apply(torch.ones((), requires_grad=True))
    y.register_hook(lambda _: seen.append(torch_private.in_custom_backward()))
    y.backward()
    assert seen == [False, True]


def test_a_hidden_frame_is_not_compiled_and_sees_dynamo():
    def outer(x):
        seen.append(bool(torch_private.dynamo_callback()))
        return x + 1

    seen, graphs = [], []
    torch_private.hide_from_dynamo(outer)
    torch.compile(outer, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    outer(torch.ones(1))
    assert (seen, graphs) == ([True, False], [])
    assert torch_private.is_module_call(torch.nn.Module.__call__)
    assert torch_private.is_bare(torch.nn.ReLU()) and not torch_private.is_bare(torch.nn.PReLU())


def test_other_views_of_a_tensor_are_counted():
    tensor = torch.zeros(4)
    assert torch_private.other_views(tensor) == 0
    views = [tensor[1:], tensor.numpy()]
    assert torch_private.other_views(tensor) == len(views)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions may not tell")
def test_an_embedding_node_tells_its_rows():
    table, rows = nn.Embedding(5, 2), torch.tensor([3, 1])
    assert torch.equal(torch_private.embedded_rows(table(rows).grad_fn), rows)
    assert torch_private.embedded_rows(table(rows).sum().grad_fn) is None
    assert torch_private.embedded_rows(checkpoint(table, rows, use_reentrant=False).grad_fn) is None


def test_gradients_go_past_the_engine_entry_and_leave_no_grad(monkeypatch):
    monkeypatch.setattr(f"torch.{torch_private.ENGINE_ENTRY}", None)
    x = torch.tensor(3.0, requires_grad=True)
    assert torch_private.gradients((x * x,), (torch.tensor(1.0),), (x,)) == (6,)
    assert x.grad is None


def test_a_batch_of_gradients_has_no_memory():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda grad: seen.append(torch_private.has_memory(grad)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [True, False]


def test_forward_mode_is_noticed():
    with torch.autograd.forward_ad.dual_level():
        assert torch_private.in_forward_mode()
    assert not torch_private.in_forward_mode()


def test_the_safe_softmax_of_a_masked_row_is_zero():
    assert torch_private.safe_softmax(torch.full((2,), -torch.inf)).tolist() == [0, 0]


@pytest.mark.parametrize("processes", [0, 1])
def test_loader_iterators_share_one_next(processes):
    iterator = iter(DataLoader(range(2), num_workers=processes))
    assert type(iterator).__next__ is attrgetter(torch_private.NEXT_BATCH)(torch)


def test_an_optimizer_makes_its_state_without_stepping():
    parameter = nn.Parameter(torch.ones(2))
    parameter.grad = torch.ones(2)
    optimizer = torch.optim.Adam([parameter])
    assert torch_private.make_state(optimizer, optimizer.param_groups[0])
    assert optimizer.state[parameter]["step"] == 0


def test_foreach_works_on_lists():
    assert torch_private.foreach.add([torch.ones(1)], 2)[0] == 3


def test_a_dispatch_mode_is_noticed():
    assert not torch_private.in_dispatch_mode()
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        assert torch_private.in_dispatch_mode()


def test_a_guard_passes_only_tensors_of_the_same_kinds():
    guard, like = torch_private.guard_for([torch.ones(3, 4)]), torch.zeros(3, 4)
    others = like.double(), like.to_sparse(), like[:2], like.mT.contiguous().mT, like.to("meta")
    assert guard(like)
    assert not any(map(guard, (*others, None, torch.nn.Parameter(like, False))))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.RMSprop])
def test_other_optimizers_step_only_what_they_have_gathered(monkeypatch, kind):
    weight = torch.nn.Parameter(torch.ones(2))
    assert f"optim.{kind.__name__}._init_group" in torch_private.STEP_GATHERS
    monkeypatch.setattr(kind, "_init_group", lambda *given: False)
    weight.grad = torch.ones(2)
    (optimizer := kind([weight], 0.1, momentum=0.5)).step()
    assert weight.tolist() == [1, 1] and not optimizer.state


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_adam_steps_only_what_it_has_gathered(monkeypatch, kind):
    seen, weight = [], torch.nn.Parameter(torch.ones(2))
    for name in torch_private.STEP_GATHERS:
        monkeypatch.setattr(f"torch.{name}", lambda *given: seen.append(given))
    weight.grad = torch.ones(2)
    (optimizer := kind([weight])).step()
    ((_, group, *lists),) = seen
    assert group is optimizer.param_groups[0] and lists == [[]] * 6
    assert group["decoupled_weight_decay"] == (kind is torch.optim.AdamW)
    assert weight.tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_an_unpickled_sparse_tensor_is_not_held():
    with torch_private.unpickling():
        loaded = weakref.ref(pickle.loads(pickle.dumps(torch.eye(2).to_sparse())))
    assert loaded() is None


def test_only_modes_that_are_not_ours_count_as_observers():
    class Ours(torch_private.FunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    with Ours(), torch.device("cpu"):
        assert not torch_private.is_observed()
    counter = torch.utils.flop_counter.FlopCounterMode(display=False)
    for mode in (counter, torch.overrides.BaseTorchFunctionMode()):
        with mode:
            assert torch_private.is_observed()


def test_a_function_mode_can_be_taken_from_under_another():
    lower, upper = (torch.overrides.BaseTorchFunctionMode() for _ in range(2))
    lower.__enter__()
    with upper:
        torch_private.remove_function_mode(lower)
        torch_private.remove_function_mode(lower)
        assert torch_private.function_modes() == [upper]


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attentions_choice_of_kernel_is_known_beforehand(dropout):
    operands = torch.ones(3, 2, 2, 4, 8, requires_grad=True).unbind()
    node = F.scaled_dot_product_attention(*operands, None, dropout).grad_fn
    assert torch_private.takes_flash_kernel(*operands, None, dropout) == ("Flash" in node.name())


def test_softmax_has_a_backward_from_its_output():
    x, grad = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4)
    (expected,) = torch.autograd.grad(output := x.softmax(-1), x, grad)
    assert torch.equal(torch_private.softmax_backward(grad, output), expected)


def test_an_unsafe_view_shares_memory_but_is_no_view():
    view = torch_private.unsafe_view(x := torch.ones(6), (2, 3))
    assert (view.data_ptr(), view._base) == (x.data_ptr(), None)


def test_later_nodes_have_larger_sequence_numbers():
    x = torch.ones(1, requires_grad=True)
    first, second = (torch_private.sequence_number(y.grad_fn) for y in (x.sin(), x.cos()))
    assert first < second


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad])
def test_the_other_fused_steps_are_found_by_name_too(monkeypatch, kind):
    seen, weight = [], nn.Parameter(torch.ones(2))
    for name in torch_private.FUSED_STEPS:
        monkeypatch.setattr(torch, name, lambda *lists, **settings: seen.append(lists))
    weight.grad = torch.ones(2)
    kind([weight], fused=True).step()
    ((weights, grads, *states),) = seen
    assert (weights[0] is weight, grads[0] is weight.grad) == (True, True)
    assert all(isinstance(state, list) for state in states)


def test_a_lazy_clone_shares_memory_until_it_is_written_to():
    clone = torch_private.lazy_clone(x := torch.arange(4.0))
    assert torch_private.address_to_read(clone[1:]) == torch_private.storage_address(x) + 4
    assert torch_private.is_copy_on_write(x)
    x.add_(1)
    assert not torch_private.is_copy_on_write(x)
    assert clone.tolist() == [0, 1, 2, 3]


def test_a_tensor_without_memory_shows_none_until_it_is_swapped():
    hollow = torch_private.tensor_without_memory((2,), (1,), torch.float32, False)
    hollow.__torch_dispatch__ = lambda *_: torch.zeros(2)
    assert type(hollow) is torch.Tensor and hollow.sin().tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="data pointer"):
        hollow.data_ptr()
    address = (x := torch.ones(2)).data_ptr()
    torch_private.swap(hollow, x)
    assert hollow.data_ptr() == address


def test_a_mode_can_be_added_below_those_that_are_in_force():
    class Passing(torch_private.FunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    own = Passing()
    torch.set_default_device("cpu")
    try:
        with torch.device("cpu"), Passing():
            torch_private.add_outermost_function_mode(own)
    finally:
        torch.set_default_device(None)
        vars(torch._GLOBAL_DEVICE_CONTEXT).clear()  # torch 2.8 can't read the None that it leaves
    assert torch_private.function_modes() == [own]
    torch_private.remove_function_mode(own)


def test_the_backend_flags_are_those_that_users_set():
    before = BackendFlags.now()
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(False, allow_tf32=None):
        inside = BackendFlags.now()
    assert (inside.onednn, inside.flash_attention, inside.math_attention) == (False, False, True)
    with inside.entered():
        assert not (torch.backends.cuda.flash_sdp_enabled() or torch.backends.mkldnn.enabled)
    assert BackendFlags.now() == before != inside


def test_operators_say_what_they_write_to_and_tensors_whether_they_have_a_storage():
    assert torch_private.declares_a_write("rrelu_with_noise")
    assert not any(map(torch_private.declares_a_write, ["add", "no_such_operator"]))
    assert torch_private.is_operator(torch.ops.aten.add) and not torch_private.is_operator(
        torch.add
    )
    assert torch_private.has_storage(torch.ones(1))
    assert not torch_private.has_storage(torch.ones(1).to_sparse())


def test_a_node_can_be_put_after_older_ones_in_backward():
    x, order = torch.ones(1, requires_grad=True), []
    first = torch_private.next_sequence_number()
    results = {"older": x.sin(), "newer": x.cos()}
    assert torch_private.sequence_number(results["older"].grad_fn) == first
    torch_private.run_last(results["newer"].grad_fn, first + 1)
    for name, each in results.items():
        each.grad_fn.register_hook(lambda *_, name=name: order.append(name))
    sum(results.values()).backward()
    assert order == ["older", "newer"]


def test_saved_tensor_hooks_can_be_lifted_and_come_back():
    with torch.autograd.graph.saved_tensors_hooks(ignore, ignore):
        with torch_private.without_saved_tensor_hooks():
            assert not torch_private.saved_tensors_are_hooked()
        assert torch_private.saved_tensors_are_hooked()


def test_dispatch_keys_carry_autocast():
    keys = torch_private.dispatch_keys()
    with torch.autocast("cpu"):
        with torch_private.with_dispatch_keys(keys):
            assert not torch.is_autocast_enabled("cpu")
        assert torch.is_autocast_enabled("cpu")


def test_the_profiler_is_noticed():
    assert not torch_private.is_profiled()
    with torch.profiler.profile():
        assert torch_private.is_profiled()


def test_apply_asks_its_class_before_it_looks_at_its_arguments(monkeypatch):
    class Next(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)

    def attribute(kind):
        x.requires_grad_()
        return plain

    x, bound_early, plain = torch.ones(1), Next.apply, Next.setup_context
    with patches.wrap(torch_private.ON_APPLY, lambda _: property(attribute)):
        assert bound_early(x).requires_grad


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("path", "use"),
    [
        (torch_private.TRANSFORM_STARTS[0], torch.func.vmap(torch.sin)),
        (torch_private.TRANSFORM_STARTS[1], torch.func.grad(torch.sum)),
        (torch_private.TRANSFORM_STARTS[2], lambda x: torch.func.jvp(torch.sin, (x,), (x,))),
        (torch_private.COMPILED_START, lambda x: torch.compile(torch.sin, backend="eager")(x)),
        (torch_private.TOTAL_NORM, lambda x: nn.utils.clip_grad_norm_([x], 1)),
        (torch_private.CLIP_WITH_NORM, lambda x: nn.utils.clip_grad_norm_([x], 1)),
    ],
)
def test_pytorch_finds_each_patched_function_by_its_name(monkeypatch, path, use):
    use(x := torch.ones(2))
    plain, seen = attrgetter(path)(torch), []
    monkeypatch.setattr(f"torch.{path}", lambda *args: seen.append(path) or plain(*args))
    use(x)
    assert seen


def test_a_call_is_observed_anew_but_not_by_the_modes_in_force():
    class Seeing(torch.overrides.TorchFunctionMode):
        def __init__(self):
            self.seen = []

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.seen.append(function)
            return function(*args, **kwargs or {})

    x, outer, inner = torch.ones(1), Seeing(), Seeing()
    with outer:
        with torch_private.unobserved(), torch_private.observed_anew(), inner:
            torch.sin(x)
        torch.cos(x)
    assert (outer.seen, inner.seen) == ([torch.cos], [torch.sin])


def test_fake_tensors_have_strides_and_aliases_but_no_memory():
    with torch_private.faking():
        huge = torch.empty(1 << 20, 1 << 20)
        transposed, doubled = huge.t(), huge.t() * 2
    assert doubled.stride() == (1, 1 << 20) and doubled.device.type == "cpu"
    assert torch_private.are_aliases(huge, transposed)
    assert not torch_private.are_aliases(huge, doubled)


def test_a_function_is_traced_to_atens_operators():
    graph = torch_private.traced(lambda x: [x.sin()], [x := torch.ones(2)])
    assert torch.ops.aten.sin.default in [node.target for node in graph.graph.nodes]
    assert torch.equal(graph(x)[0], x.sin())


def test_backward_goes_from_an_edge_whose_tensor_is_gone_and_past_the_engine_entry(monkeypatch):
    x, other = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    y = 3 * x + other
    edge, memory = torch_private.edge_of(y), weakref.ref(y.untyped_storage())
    del y
    assert memory() is None
    monkeypatch.setattr(f"torch.{torch_private.ENGINE_ENTRY}", None)
    torch_private.accumulate([edge], [torch.ones(2)], [x], False)
    assert x.grad.tolist() == [3, 3] and other.grad is None


def test_a_version_counter_follows_its_tensor_and_holds_no_values():
    counter = torch_private.version_counter(x := torch.ones(2))
    x.add_(1)
    assert (counter.numel(), torch_private.version(counter)) == (0, torch_private.version(x))


def test_a_backward_pass_knows_its_number_and_whether_it_retains_the_graph():
    y, seen = torch.ones(1, requires_grad=True) * 2, []
    y.register_hook(
        lambda _: seen.append((torch_private.backward_number(), torch_private.retains_graph()))
    )
    y.backward(retain_graph=True)
    y.backward()
    (first, retains), (second, ends) = seen
    assert first != second and (retains, ends) == (True, False)


def test_an_uncoalesced_tensor_gives_its_parts_as_they_are():
    x = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=False)
    assert [part.tolist() for part in torch_private.sparse_parts(x)] == [[[1, 1]], [2, 3]]


def test_a_librarys_operator_is_told_from_pytorchs():
    with torch.library._scoped_library("pinned", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        assert torch_private.is_custom_operator(torch.ops.pinned.twice)
        assert torch_private.is_custom_operator(torch.ops.pinned.twice.default)
    own = torch.ops.aten.add, torch.ops.aten.add.Tensor, torch.add
    assert not any(map(torch_private.is_custom_operator, own))


@pytest.mark.parametrize(
    "context",
    [
        lambda: torch.autocast("cpu"),
        torch.autograd.forward_ad.dual_level,
        lambda: torch.autograd.set_detect_anomaly(True),
        lambda: torch.autograd.graph.saved_tensors_hooks(ignore, ignore),
        lambda: torch.utils.flop_counter.FlopCounterMode(display=False),
    ],
)
def test_what_changes_autograd_or_the_operators_is_noticed(context):
    assert torch_private.is_undisturbed()
    with context():
        assert not torch_private.is_undisturbed()


def test_a_node_says_whether_backward_has_freed_what_it_saved():
    result = torch.ones((), requires_grad=True).exp()
    assert not torch_private.has_freed_tensors(result.grad_fn)
    result.backward()
    assert torch_private.has_freed_tensors(result.grad_fn)


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_a_hook_on_the_node_that_accumulates_is_seen(register):
    leaf = torch.ones(1, requires_grad=True)
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    assert not torch_private.has_accumulation_hooks(leaf)
    with getattr(node, register)(ignore):
        assert torch_private.has_accumulation_hooks(leaf)


def test_a_storage_counts_its_tensors():
    tensor = torch.ones(2)
    storage = tensor.untyped_storage()
    handle = torch_private.storage_handle(storage)
    before = torch_private.storage_owners(handle)
    views = [tensor[:1], tensor[1:]]
    assert torch_private.storage_owners(handle) == before + len(views)


def test_an_operator_is_named_without_atens_namespace():
    assert torch_private.operator_name(torch.ops.aten.add.Tensor) == "add"


def test_a_backward_pass_says_which_gradients_it_wants():
    first, second, seen = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), []

    def look(*_):
        nodes = torch_private.next_nodes(product.grad_fn)
        seen.append((torch_private.goes_to_every_leaf(), *map(torch_private.is_wanted, nodes)))

    (product := first * second).grad_fn.register_prehook(look)
    torch.autograd.grad(product.sum(), first, retain_graph=True)
    product.sum().backward(inputs=second, retain_graph=True)
    product.sum().backward()
    assert seen == [(False, True, False), (False, False, True), (True, True, True)]


def test_a_witness_is_told_what_it_will_not_see_and_can_be_set_aside():
    class Noting(torch_private.Witness):
        def looks_away(self):
            seen.append("away")

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs or {})

    x, seen = torch.ones(2), []
    with Noting():
        with torch_private.hidden_from_others():
            torch_private.lazy_clone(x)
        with torch_private.unobserved():
            x.neg()
        with torch_private.undisturbed():
            x.neg()
    assert seen == [torch_private.LAZY_CLONE, "away"]


def test_addresses_are_read_without_ending_copy_on_write():
    x = torch.ones(4)
    copy = torch_private.lazy_clone(x)
    first, second = torch_private.addresses_to_read([x[1:], copy[1:]])
    assert first == second and torch_private.is_copy_on_write(copy)
