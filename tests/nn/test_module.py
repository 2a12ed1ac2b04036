"""The Module protocol. Each scenario runs on PyTorch and on tcompile, and must tell the same story."""

import copy
import importlib
import pickle
from collections import OrderedDict

import pytest
import torch
from support import assert_same, counted, dtype_name, normal

import tcompile
from tcompile import nn as our_nn

pytestmark = pytest.mark.filterwarnings("ignore")
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)


def filled(xp, module):
    for seed, parameter in enumerate(module.parameters()):
        parameter.data = normal(xp, *parameter.shape, seed=seed)
    return module


def small(xp):
    nn = xp.nn
    return filled(xp, nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Sequential(nn.Tanh())))


def refusal(function, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        function(*args, **kwargs)
    return caught.type.__name__


def forward_hooks(xp, wrap):
    net, x, seen = small(xp), normal(xp, 2, 3), []
    run, results = wrap(net), []
    results.append(run(x))
    handles = [
        net[0].register_forward_pre_hook(lambda m, args: args[0] * 2),
        net[0].register_forward_pre_hook(lambda m, args: (args[0] + 1,), prepend=True),
        net[2].register_forward_pre_hook(lambda m, a, k: ((), {"input": -a[0]}), with_kwargs=True),
        net[2].register_forward_hook(lambda m, a, k, out: out + k["input"], with_kwargs=True),
        net[1].register_forward_hook(lambda m, args, out: seen.append(args[0].detach())),
    ]
    for handle in handles[::-1]:
        results += [run(x), run(x)]
        handle.remove()
    return results, run(x), seen


def backward_hooks(xp, wrap):
    net, seen = small(xp), []
    net[0].register_full_backward_hook(lambda m, into, out: seen.append((into, out)))
    net[1].register_full_backward_hook(lambda m, into, out: (into[0] * 3 + 1,))
    net[2].register_full_backward_pre_hook(lambda m, out: (out[0].flip(0),))
    run = wrap(net)
    for trained in (True, True, False):
        x = normal(xp, 5, 3, grad=trained)
        (run(x) * normal(xp, 5, 4)).sum().backward()
        seen.append(x.grad)
    return seen, net[0].weight.grad


def lazy_layers(xp, wrap):
    def build(nn=xp.nn):
        return nn.Sequential(
            nn.LazyConv1d(4, 2, groups=2), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(2)
        )

    net, loaded, x = build(), build(), normal(xp, 3, 6, 4)
    held, run = list(net.parameters()), wrap(net)
    first = run(x)
    loaded.load_state_dict(filled(xp, net).state_dict())
    same = [a is b for a, b in zip(held, net.parameters())]
    return list(first.shape), run(x), loaded(x), same, type(net[3]).__name__, net[3].in_features


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("story", [forward_hooks, backward_hooks, lazy_layers])
def test_calls(story, compiled):
    wrap = tcompile.compile(backend="numpy", disable=not compiled)
    assert_same(story(tcompile, wrap), story(torch, lambda net: net), 1e-4)


@scenario
def a_lazy_subclass(xp):
    class Silent(xp.nn.LazyLinear):
        cls_to_become = None

        def forward(self, x):
            return super().forward(x).abs() * 0

    layer = Silent(2)
    return [layer(xp.ones(3)) for _ in range(2)], type(layer).__name__


@scenario
def a_subclass_with_private_methods_of_its_own(xp):
    names = ("_add_hook", "_find", "_load", "_named", "_overrides", "_register", "_take")
    net = type("Net", (xp.nn.Module,), dict.fromkeys(names, lambda self: 0))()
    net.inner = small(xp)
    net.register_forward_hook(print)
    net.load_state_dict(net.state_dict())
    return [*net.parameters(), net.get_parameter("inner.0.bias")]


@scenario
def a_parameter_with_arguments_of_its_own(xp):
    class Tagged(xp.nn.Parameter):
        def __new__(cls, data, tag):
            made = super().__new__(cls, data)
            made.tag = tag
            return made

    return Tagged(xp.ones(2), tag="frozen").tag


@scenario
def a_subclass_with_its_own_to_and_parameters(xp):
    class Net(xp.nn.Linear):
        def to(self, device):
            self.device = device
            return super().to(device)

        def parameters(self):
            return [self.bias]

    net = Net(2, 2).to("cpu").double().cpu()
    return net.device, dtype_name(net.weight)


@scenario
def norms_that_start_at_zero(xp):
    def reset_parameters(self):
        xp.nn.init.zeros_(self.weight)

    nn, made = xp.nn, []
    for layer, *sizes in (
        (nn.LayerNorm, 2),
        (nn.RMSNorm, 2),
        (nn.GroupNorm, 1, 2),
        (nn.BatchNorm1d, 2),
    ):
        made.append(type("Zeroed", (layer,), {"reset_parameters": reset_parameters})(*sizes).weight)
    return made


@scenario
def hooks_after_an_error(xp):
    layer, seen = xp.nn.Linear(2, 2), []
    layer.register_forward_hook(lambda *args: seen.append("usual"))
    layer.register_forward_hook(lambda m, a, out: seen.append(out), always_call=True)
    return refusal(layer, xp.ones(3)), seen, len(layer._forward_hooks)


@scenario
def attributes(xp):
    nn, net = xp.nn, small(xp)
    net.scale, net.kept = nn.Parameter(xp.ones(2)), nn.Buffer(xp.ones(1))
    net.passing, net.plain = nn.Buffer(xp.ones(1), persistent=False), xp.ones(1)
    net.twin, net.kept = net[0], xp.zeros(3)
    del net[1].bias
    return [
        [list(net.state_dict()), "scale" in dir(net), net.get_submodule("2.0") is net[2][0]],
        [
            [name for name, _ in f()]
            for f in (net.named_parameters, net.named_buffers, net.named_modules)
        ],
        [net.get_parameter("0.weight"), net.get_buffer("1.running_var")],
        [refusal(f, "0.bias") for f in (net.get_buffer, net.get_submodule)],
        refusal(net.get_parameter, "kept"),
        refusal(setattr, net, "scale", xp.ones(2)),
        refusal(net.register_buffer, "a.b", xp.ones(2)),
        refusal(net.register_buffer, "train", xp.ones(2)),
        refusal(net.set_submodule, "2.absent", nn.Tanh(), strict=True),
        refusal(nn.Module()),
    ]


@scenario
def state_dicts(xp):
    net, other = small(xp), small(xp).double()
    state = {
        k: v + 1
        for k, v in net.state_dict().items()
        if k not in ("0.bias", "1.num_batches_tracked")
    }
    state |= {"0.extra": xp.ones(1), "2.0.deep.er": xp.ones(1), "0.weight.part": xp.ones(1)}
    keys = net.load_state_dict(state, strict=False)
    other[0].weight.requires_grad_(False)
    done = other.load_state_dict(net.state_dict(), assign=True)
    return [
        keys.missing_keys, sorted(keys.unexpected_keys), repr(done),
        other.state_dict(destination={"first": 1}, prefix="model."),
        [parameter.requires_grad for parameter in other.parameters()],
        other[0].weight.data_ptr() == net[0].weight.data_ptr(),
        refusal(net.load_state_dict, state),
        refusal(net.load_state_dict, {"0.bias": xp.ones(9)}, strict=False),
        refusal(net.load_state_dict, [1]),
    ]  # fmt: skip


@scenario
def custom_state(xp):
    class Counter(xp.nn.Linear):
        count = 3

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"] + 1

        def _load_from_state_dict(self, state, prefix, *others):
            state[f"{prefix}weight"] = state.pop(f"{prefix}gamma")
            super()._load_from_state_dict(state, prefix, *others)

    def rename(module, state, prefix, metadata):
        state[f"{prefix}gamma"] = state.pop(f"{prefix}weight") * 2

    net, seen = filled(xp, xp.nn.ModuleList([Counter(2, 2)])), []
    net[0].register_state_dict_post_hook(rename)
    net[0].register_state_dict_pre_hook(lambda m, prefix, keep: seen.append(prefix))
    net[0].register_load_state_dict_pre_hook(lambda m, state, *others: state.pop("0.bias"))
    net.register_load_state_dict_post_hook(lambda m, keys: keys.missing_keys.clear())
    net.load_state_dict(net.state_dict())
    return net.state_dict(), seen


@scenario
def conversions(xp):
    net = small(xp)
    net(normal(xp, 2, 3)).sum().backward()
    weight = net[0].weight
    kinds = [
        [dtype_name(x) for x in (*convert().state_dict().values(), weight.grad)]
        for convert in (net.double, net.bfloat16, lambda: net.to("cpu", xp.float32))
    ]
    with xp.device("meta"):
        built = xp.nn.Sequential(xp.nn.Conv2d(2, 4, 3), xp.nn.BatchNorm2d(4), xp.nn.MaxPool2d(2))
        shape = list(built(xp.empty(2, 2, 9, 9)).shape)
    devices = [built[0].weight.is_meta, built.to_empty(device="cpu")[1].running_var.is_meta]
    skipped = xp.nn.utils.skip_init(xp.nn.Linear, 2, 3).weight.is_meta
    return kinds, net[0].weight is weight, shape, devices, skipped, refusal(net.to, xp.int32)


@scenario
def containers(xp):
    nn = xp.nn
    a, b, c = nn.ReLU(), nn.Tanh(), nn.GELU()
    listed, chain = nn.ModuleList([a, b]), nn.Sequential(OrderedDict(x=a, y=b, z=c))
    listed.insert(1, c)
    listed += [a, a]
    del listed[0]
    keyed = nn.ModuleDict([("b", b), ("a", a)])
    keyed.update({"c": c})
    values = nn.ParameterList([xp.ones(1), 3]).append(nn.Parameter(xp.zeros(2)))
    named = nn.ParameterDict({"z": xp.ones(1), "y": xp.zeros(2)})
    named["x"] = xp.ones(3)
    shown = [
        listed + listed,
        listed.pop(0),
        listed[1:],
        chain[1:],
        chain + chain,
        chain * 2,
        keyed.pop("b"),
        keyed,
    ]
    facts = "a" in keyed, "b" in keyed, values[1], values[-1], len(values[1:]), named.get("q")
    return [*map(repr, shown)], facts, list(values.state_dict()), list(named.state_dict())


@scenario
def printing(xp):
    nn = xp.nn
    layers = nn.Conv2d(2, 4, 3, 2, 1, bias=False), nn.ReLU(True), nn.MaxPool2d(2), nn.AvgPool2d(2)
    more = nn.Dropout(0.1), nn.Flatten(), nn.Linear(2, 3), nn.GRU(2, 3, 2), nn.Embedding(3, 2, 0)
    return repr(nn.Sequential(*layers, nn.Sequential(*more), nn.MSELoss(), nn.LeakyReLU()))


@scenario
def parametrizations(xp):
    class Doubled(xp.nn.Module):
        def forward(self, x):
            return 2 * x

        def right_inverse(self, x):
            return x / 2

    tools, layer = xp.nn.utils.parametrize, filled(xp, xp.nn.Linear(2, 2))
    held = layer.weight
    for _ in range(2):
        tools.register_parametrization(layer, "weight", Doubled())
    story = [copy.deepcopy(layer.state_dict()), tools.is_parametrized(layer, "bias")]
    layer.weight = xp.ones(2, 2)
    story += [held.clone(), refusal(tools.register_parametrization, layer, "bias", xp.nn.GLU())]
    tools.remove_parametrizations(layer, "weight")
    older = xp.nn.utils.weight_norm(filled(xp, xp.nn.Linear(2, 2)))
    newer = xp.nn.utils.parametrizations.weight_norm(xp.nn.Linear(2, 2))
    newer.load_state_dict(older.state_dict())
    spectral = xp.nn.utils.spectral_norm(xp.nn.Linear(2, 2))
    xp.nn.init.eye_(spectral.weight.data)
    removed = xp.nn.utils.remove_spectral_norm(copy.deepcopy(spectral))
    return (
        story,
        layer.weight is held,
        held,
        newer.weight,
        spectral.weight_orig,
        [*removed.state_dict()],
    )


@scenario
def vectors_and_clipping(xp):
    utils, net = xp.nn.utils, small(xp)
    utils.vector_to_parameters(normal(xp, 24), net.parameters())
    net(normal(xp, 5, 3)).square().sum().backward()
    norm = utils.clip_grad_norm_(net.parameters(), 0.5, "inf")
    utils.clip_grad_value_(net.parameters(), 0.3)
    return norm, utils.parameters_to_vector(p.grad for p in net.parameters())


@pytest.mark.parametrize("story", SCENARIOS)
def test_scenario(story):
    assert_same(story(tcompile), story(torch), 1e-4)


def test_a_refused_state_dict_changes_nothing():
    net = small(tcompile)
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(RuntimeError, match=r"size mismatch for 1\.bias"):
        net.load_state_dict({k: v + 1 for k, v in before.items()} | {"1.bias": tcompile.ones(9)})
    assert_same(net.state_dict(), before)


def test_compiling_in_place_sees_later_hooks_and_is_not_copied():
    net, x = small(tcompile).eval(), normal(tcompile, 2, 3)
    expected = net(x)
    net.compile(backend="numpy", fullgraph=True)
    with counted() as rise:
        assert_same([net(x), net(x), pickle.loads(pickle.dumps(net))(x)], [expected] * 3)
    assert rise["graphs_compiled"] == 1
    net.register_forward_hook(lambda module, args, output: -output)
    assert_same(net(x), -expected)


def test_a_copy_of_a_compiled_module_keeps_its_hooks():
    net = tcompile.compile(our_nn.Identity(), backend="numpy")
    net.register_forward_hook(lambda module, args, output: -output)
    assert copy.deepcopy(net)(tcompile.ones(())).item() == -1


def test_a_layer_can_be_made_inside_one_graph():
    @tcompile.compile(backend="numpy", fullgraph=True)
    def loss(x):
        return our_nn.MSELoss()(our_nn.Softmax(dim=1)(x), our_nn.ZeroPad1d(1)(x[:, 2:]))

    x = normal(tcompile, 2, 5)
    assert_same([loss(x) for _ in range(3)], [loss.__wrapped__(x)] * 3)


@pytest.mark.parametrize(
    "path",
    [
        "modules.batchnorm._BatchNorm",
        "modules.loss._Loss",
        "modules.utils._pair",
        "modules.module.Module",
        "parameter.Parameter",
    ],
)
def test_pytorchs_import_paths(path):
    module, _, name = path.rpartition(".")
    assert callable(getattr(importlib.import_module(f"tcompile.nn.{module}"), name))


@pytest.mark.parametrize("module", [our_nn, our_nn.functional, our_nn.utils])
def test_a_missing_name_points_to_the_docs(module):
    with pytest.raises(AttributeError, match=r"docs/operators\.md"):
        module.absent  # noqa: B018
