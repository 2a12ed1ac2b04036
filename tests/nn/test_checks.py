"""Modules, loaders, optimizers and scalers refuse what PyTorch's do, and take what they take."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from support import assert_same, normal

import tcompile

pytestmark = pytest.mark.filterwarnings("ignore")

REFUSED = """
nn.Module(3)
nn.Linear(1, 1).to("cpu", copy=True)
nn.Linear(1, 1).to("cpu", torch.float32, True, True)
nn.Sequential(nn.ReLU()).insert(-2, nn.ReLU())
nn.Sequential(nn.ReLU()).insert(2, nn.ReLU())
nn.Sequential(nn.ReLU()) + [nn.ReLU()]
nn.Sequential(nn.ReLU()) * 0
nn.Unflatten(1, (2, 5.0))
nn.Hardtanh(1, 1)
nn.Bilinear(0, 1, 1)
nn.MultiMarginLoss(p=3)
nn.TripletMarginLoss(margin=0)
nn.TripletMarginWithDistanceLoss(margin=-1)
nn.CircularPad2d(1)(torch.ones(3, 3))
nn.LSTM(2, 2, 1, True, False, True)
nn.LSTM(0, 2)
nn.GRUCell(2, 2)(x, x[None])
nn.CrossEntropyLoss(ignore_index=1)(x, x / 2)
nn.GRU(2, 2, 1, 0.5)
nn.GRU(2, 2)(torch.ones(1, 2).double())
nn.init.zeros_(nn.LazyLinear(2).bias)
nn.init.ones_(nn.LazyBatchNorm1d().double().weight)
layer.load_state_dict(nn.Linear(2, 2, device="meta").state_dict())
layer.register_load_state_dict_post_hook(lambda m, keys: keys); layer.load_state_dict({}, False)
layer.register_forward_pre_hook(lambda m, a, k: a, with_kwargs=True); layer(x)
layer.register_full_backward_hook(lambda m, into, out: (x,)); layer(x).sum().backward()
layer.register_forward_hook(lambda *a: 1 / 0, always_call=True); layer(torch.ones(3))
p = nn.Parameter(torch.ones(2), False); p.add_(layer.bias); layer.extra = p
data.DataLoader(rows).batch_size = 2
data.DataLoader(rows).sampler = [0]
data.DataLoader(rows).batch_sampler = [[0]]
data.DataLoader(rows).drop_last = True
data.DataLoader(rows).dataset = rows
data.DataLoader(rows, multiprocessing_context="spawn")
data.DataLoader(rows, num_workers=1, prefetch_factor=-1)
iter(data.DataLoader(rows, timeout=1))
list(data.ChainDataset([rows]))
data.WeightedRandomSampler([1.0], 1, replacement=1)
optim.Adam([layer.bias], fused=True, foreach=True)
optim.AdamW([layer.bias], betas=(0, 0.9))
sgd.register_step_pre_hook(lambda *a: 3); sgd.step()
o = optim.LBFGS([layer.bias]); o.add_param_group({"params": layer.weight}); o.step(lambda: 0)
optim.lr_scheduler.OneCycleLR(sgd, 1.0, 10, pct_start=1)
optim.lr_scheduler.CosineAnnealingWarmRestarts(sgd, 2, eta_min="0")
layer(x).sum().backward(); scaler.step(sgd)
scaler.update(2.0)
scaler.scale(x); scaler.step(sgd)
scaler.scale(x); scaler.unscale_(sgd); scaler.update()
scaler.scale(x); scaler.update(torch.ones(2))
""".strip().splitlines()


def run(xp, code):
    layer = xp.nn.Linear(2, 2)
    scope = {"torch": xp, "nn": xp.nn, "optim": xp.optim, "data": xp.utils.data}
    scope |= {"layer": layer, "x": xp.ones(1, 2), "sgd": xp.optim.SGD(layer.parameters())}
    exec(code, scope | {"rows": [1, 2], "scaler": xp.amp.GradScaler("cpu")})


@pytest.mark.parametrize("code", REFUSED)
def test_refusals(code):
    with pytest.raises(Exception) as expected:
        run(torch, code)
    with pytest.raises(expected.type):
        run(tcompile, code)


def test_a_group_cannot_ask_for_a_differentiable_step():
    group = {"params": [tcompile.ones(1, requires_grad=True)], "differentiable": True}
    with pytest.raises(NotImplementedError, match="differentiable"):
        tcompile.optim.SGD([group]).step()


def mixin_after_module(xp):
    class Sized:
        def __init__(self, size):
            self.size = size

    class Net(xp.nn.Module, Sized):
        call_super_init = True

    return Net(size=3).size


def transient_buffer_replaced(xp):
    net = xp.nn.Module()
    net.register_buffer("gain", xp.ones(1), persistent=False)
    net.gain = xp.nn.Parameter(xp.zeros(1))
    return net.state_dict()


def extra_state_that_resizes(xp):
    class Growing(xp.nn.Module):
        def get_extra_state(self):
            return self.head.out_features

        def set_extra_state(self, size):
            self.head = xp.nn.Linear(1, size)

    source, target = Growing(), Growing()
    source.set_extra_state(3)
    target.load_state_dict(source.state_dict())
    return xp.equal(source.head.weight, target.head.weight)


def state_of_the_present_version_is_not_upgraded(xp):
    class Doubled(xp.nn.Module):
        _version = 2

        def _load_from_state_dict(self, state, prefix, local_metadata, *others):
            if local_metadata.get("version", 1) < 2:
                state[prefix + "gain"] = state[prefix + "gain"] * 2
            super()._load_from_state_dict(state, prefix, local_metadata, *others)

    net = xp.nn.Sequential(Doubled(), xp.nn.BatchNorm1d(1))
    net[0].register_buffer("gain", xp.tensor(3.0))
    net.load_state_dict(copy.deepcopy(net.state_dict()))
    own = net[0].gain.item()
    net.load_state_dict({"0.gain": xp.ones(1)}, strict=False)
    return own, net[0].gain, dict(net.state_dict()._metadata)


def slices_and_repeats_of_a_sequential(xp):
    class Residual(xp.nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    net = same = Residual(xp.nn.Tanh(), xp.nn.Sigmoid())
    net *= 2
    return len(same), net[1:](xp.ones(2))


def padded_inference(xp):
    layer = xp.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    net = xp.nn.TransformerEncoder(layer, 2, xp.nn.LayerNorm(4)).eval()
    for seed, parameter in enumerate(net.parameters()):
        parameter.data = normal(xp, *parameter.shape, seed=seed)
    x = normal(xp, 2, 3, 4)
    masks = [xp.tensor([[0, 0, 0], row]).bool() for row in ([0, 0, 1], [0, 1, 0])]
    with xp.no_grad():
        results = [net(x, src_key_padding_mask=mask) for mask in masks]
    return results, net(x, src_key_padding_mask=masks[0])


def damaged_samples(xp):
    class Files(xp.utils.data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return 6 // (index - 2)

    class Stream(xp.utils.data.IterableDataset):
        def __iter__(self):
            return map(Files().__getitem__, range(6))

    seen = []
    for dataset in (Files(), Stream()):
        for size in (None, 2):
            batches = iter(xp.utils.data.DataLoader(dataset, size))
            for _ in range(7):
                try:
                    seen.append(next(batches, "end"))
                except ZeroDivisionError:
                    seen.append("damaged")
    return seen


def unusual_indices(xp):
    rows = xp.utils.data.TensorDataset(xp.arange(12).view(6, 2))
    samplers = np.array([4, 1, 2], np.uint8), [slice(0, 2), slice(3, 5)], [[0, 1], [5, 2]], [-1, 0]
    loaders = [xp.utils.data.DataLoader(rows, 2, sampler=sampler) for sampler in samplers]
    return [(list(loader), len(iter(loader))) for loader in loaders]


def versions_of_running_statistics(xp):
    norms = xp.nn.BatchNorm1d(3), xp.nn.InstanceNorm1d(3, track_running_stats=True)
    before = [norm.running_var._version for norm in norms]
    for norm in norms:
        norm(normal(xp, 2, 3, 4))
    return [norm.running_var._version > version for norm, version in zip(norms, before)]


def resized_bytes(xp):
    image = (normal(xp, 1, 2, 4, 6).sigmoid() * 255).to(xp.uint8)
    return xp.nn.functional.interpolate(image, scale_factor=2, mode="bilinear")


@pytest.mark.parametrize(
    "story",
    [
        mixin_after_module,
        transient_buffer_replaced,
        extra_state_that_resizes,
        state_of_the_present_version_is_not_upgraded,
        slices_and_repeats_of_a_sequential,
        padded_inference,
        damaged_samples,
        unusual_indices,
        versions_of_running_statistics,
        resized_bytes,
    ],
)
def test_same_story(story):
    assert_same(story(tcompile), story(torch), 1e-4)


def test_a_copy_of_a_lazy_layer_can_be_set_only_after_its_first_call():
    layer = pickle.loads(pickle.dumps(tcompile.nn.LazyLinear(2)))
    layer.load_state_dict(tcompile.nn.LazyLinear(2).state_dict())
    with pytest.raises(ValueError, match="call it once"):
        layer.bias.data.zero_()
    layer(tcompile.ones(3))
    assert layer.bias.data.zero_().tolist() == [0, 0]


def test_removed_hooks_leave_nothing_behind():
    layer = tcompile.nn.Identity()
    for _ in range(5):
        layer.register_forward_hook(print, with_kwargs=True).remove()
    assert len(layer._hook_options) == 1


def test_a_copy_to_meta_has_pytorchs_strides_and_history():
    def moved(xp):
        x = xp.ones(2, 3, 4, 5, requires_grad=True).contiguous(memory_format=xp.channels_last)
        copies = [y.to("meta") for y in (x, x[:, :, ::2], x[:1].expand(4, 3, 4, 5), x.detach())]
        layer = xp.nn.Conv2d(3, 4, 3).to(memory_format=xp.channels_last).to("meta")
        return [(y.stride(), y.is_leaf, y.requires_grad) for y in (*copies, layer.weight)]

    assert moved(tcompile) == moved(torch)


def test_a_product_with_a_meta_tensor_has_no_values():
    assert (tcompile.ones(2, 3) @ tcompile.ones(3, 1, device="meta")).is_meta


@pytest.mark.parametrize("zeros", [1, 2, 3])
def test_a_scattered_product_has_the_second_derivatives_of_a_plain_one(zeros):
    def hessian(xp, product):
        x = xp.tensor([0.0] * zeros + [2.0, 3.0], dtype=xp.float64)
        return xp.autograd.functional.hessian(product, x)

    def scattered(x):
        return x.new_ones(1).scatter_reduce(0, x.detach().long() * 0, x, "prod").sum()

    by_factors = hessian(torch, lambda x: math.prod(x))
    assert_same(hessian(tcompile, scattered), by_factors)
