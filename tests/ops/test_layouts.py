"""Operators on images give PyTorch's strides, whichever way their input lies in memory."""

import random

import pytest
import torch
from op_db import strides_of
from support import assert_same, normal, sampled
from test_table import tensors_in

import tcompile

# `a` is a batch of images, `b` of volumes and `c` of sequences.
CASES = """
    F.max_pool2d(a,2)  F.max_pool2d(a,3,2,1,return_indices=True)  F.avg_pool2d(a,2)
    F.lp_pool2d(a,2,2)  F.adaptive_avg_pool2d(a,3)  F.adaptive_max_pool2d(a,3)
    F.max_unpool2d(*F.max_pool2d(a,2,return_indices=True),2)  F.max_pool3d(b,2)  F.avg_pool3d(b,2)
    F.lp_pool3d(b,2,2)  F.adaptive_avg_pool3d(b,3)  F.adaptive_max_pool3d(b,3)
    F.max_unpool3d(*F.max_pool3d(b,2,return_indices=True),2)  F.max_pool1d(c,2)
    F.max_pool1d(c.detach(),2)  F.max_pool2d(c,2)  F.avg_pool1d(c,2)  F.lp_pool1d(c,2,2)
    F.adaptive_avg_pool1d(c,3)  F.adaptive_max_pool1d(c,3)
    F.max_unpool1d(*F.max_pool1d(c,2,return_indices=True),2)  F.interpolate(c,9)
    F.interpolate(c,9,mode="linear")  F.interpolate(a,9,mode="bilinear",antialias=True)
    F.interpolate(a,(4,6),mode="bilinear")  F.interpolate(a,9)  F.interpolate(b,3,mode="area")
    F.pixel_shuffle(a,2)  F.pixel_unshuffle(a,2)  F.channel_shuffle(a,2)  F.channel_shuffle(b,2)
    F.channel_shuffle(c,2)  F.group_norm(a,2)  F.group_norm(b,2)  F.group_norm(c,2)
    F.batch_norm(a,None,None,training=True)  F.batch_norm(b,None,None,training=True)
    F.batch_norm(c,None,None,training=True)  F.instance_norm(a)  F.rms_norm(a,(6,))
    F.layer_norm(a,(6,))  F.local_response_norm(a,2)  F.normalize(a)  F.pad(a,(1,1,1,1))
    F.pad(a,(0,0,0,0,1,1))  F.pad(a,(-1,-1))  F.pad(a,(0,0))  F.pad(c,(1,1))
    F.pad(a,(1,)*4,"reflect")  F.pad(a,(1,)*6,"reflect")  F.pad(b,(1,)*6,"reflect")
    F.pad(b,(1,)*6,"replicate")  F.pad(c,(1,)*2,"reflect")  F.pad(a,(1,)*4,"circular")
    F.dropout(a)  F.dropout2d(a)  F.alpha_dropout(a,training=True)  F.prelu(a,torch.ones(8))
    F.glu(a,1)  F.softmax(a,1)  F.log_softmax(a,1)
    F.grid_sample(a,torch.zeros(2,3,3,2),align_corners=False)  torch.cat([a,a],1)
    torch.cat([a,a.contiguous()],1)  torch.cat([b,b])  torch.stack([a,a])  a.roll(1,2)  a.flip(3)
    a.rot90(1,(2,3))  a[torch.tensor([1,0])]  a[:,torch.tensor([1,0,2])]
    a[:,:,torch.tensor([1,0,2])]  a.index_select(0,torch.tensor([1,0]))  a.repeat(2,1,1,1)
    a.repeat_interleave(2,0)  a.mean(1,keepdim=True)  a.mean(2,keepdim=True)  a.amax(0)
    a.cumsum(1)  torch.rand_like(a)  torch.bernoulli(a.detach().sigmoid())
    torch.normal(a.detach(),1.0)  torch.poisson(a.detach().abs())  F.rrelu(a,training=True)
    F.gumbel_softmax(a)  F.mse_loss(a,a.detach(),reduction="none")
    F.binary_cross_entropy_with_logits(a,a.detach(),reduction="none")  a.masked_fill(a>0,1)
    a.index_fill(1,torch.tensor([0]),1)  a.index_add(0,torch.tensor([1,0]),a)
    a.scatter(0,a.long()*0,a)  a.topk(2,1)  a.sort(1)  a.clone()  a.double()  a.tril()
""".split()  # noqa: SIM905
RANDOM = ("dropout", "rand_like", "bernoulli", "normal(", "poisson", "rrelu", "gumbel")


def stored(xp, how, batch, channels, *lengths):
    x = normal(xp, batch, 2 * channels, *lengths)
    if how in ("channels last", "with gaps"):
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    elif how == "transposed":
        x = x.mT.contiguous().mT
    x = x[:, :channels]
    return (x if how == "with gaps" else x.clone()).requires_grad_()


def results(xp, code, how, wrap=lambda function: function):
    function = eval(f"lambda a, b, c: {code}", {"torch": xp, "F": xp.nn.functional})
    shapes = (2, 8, 4, 6), (2, 4, 4, 6, 4), (2, 4, 6)
    return tensors_in(wrap(function)(*[stored(xp, how, *shape) for shape in shapes]))


def check(code, how, *wrap):
    ours, theirs = results(tcompile, code, how, *wrap), results(torch, code, how)
    assert list(map(strides_of, ours)) == list(map(strides_of, theirs))
    if not any(name in code for name in RANDOM):
        assert_same(ours, theirs)


@pytest.mark.parametrize("code", CASES)
def test_eager(code):
    for how in ("contiguous", "channels last", "with gaps", "transposed"):
        check(code, how)


@pytest.mark.parametrize("code", sampled(CASES, 3))
def test_compiled(code):
    check(code, "channels last", tcompile.compile(backend="numpy", dynamic=True))


@pytest.mark.parametrize(
    "prepare", ["x[None]", "x[None].double().clone() / 2", "x.unsqueeze(0)[:, :, :1] / 2"]
)
def test_a_lone_picture_counts_as_channels_last_where_it_does_in_pytorch(prepare):
    def strides(xp):
        image = eval(prepare, {"x": normal(xp, 4, 6, 3).permute(2, 0, 1)})
        return strides_of(xp.nn.functional.interpolate(image, scale_factor=2))

    assert strides(tcompile) == strides(torch)


STEPS = """
    a.permute(order)  a.permute(order)  a+b  a+b  a*2  a.sin()  a.relu()  a.unsqueeze(dim)
    a.select(dim,0)  a.narrow(dim,0,1)  a.squeeze(dim)  a.unfold(dim,2,1)  a.expand(1,*a.shape)
    a.where(a>0,b)  a.contiguous()
""".split()  # noqa: SIM905


def test_dimensions_of_size_1_have_pytorchs_strides_and_their_say():
    rng = random.Random(0)
    for _ in range(400):
        shapes = [[rng.choice((1, 1, 2, 3)) for _ in range(rng.randint(2, 4))] for _ in range(2)]
        made = [(torch.ones(shape), tcompile.ones(shape)) for shape in shapes]
        while len(made) < 8 and (rank := made[-1][0].ndim):
            step, (a, b) = rng.choice(STEPS), (made[-1], rng.choice(made))
            given = {"dim": rng.randrange(rank), "order": rng.sample(range(rank), rank)}
            try:
                theirs = eval(step, {"a": a[0], "b": b[0]} | given)
            except RuntimeError:
                continue
            made.append((theirs, eval(step, {"a": a[1], "b": b[1]} | given)))
            assert made[-1][1].stride() == theirs.stride(), (step, a[0].shape, a[0].stride())


@pytest.mark.parametrize(
    "code", ["x * 2", "x.clone()", "torch.ones_like(x) + x", "F.avg_pool2d(x, 2)"]
)
def test_symbolic_strides_may_change_their_order(code):
    function = eval(f"lambda x: {code}", {"torch": tcompile, "F": tcompile.nn.functional})
    compiled = tcompile.compile(function, backend="numpy", dynamic=True)
    whole = normal(tcompile, 12, 12, 12, 12)
    for call, stop in enumerate((4, 6, 8, 10, 12, 4)):
        x = (whole.permute(0, 3, 1, 2) if call % 2 else whole)[:4:2, :6:2, :stop:2, :8:2]
        assert compiled(x).stride() == function(x).stride()
        assert_same(compiled(x), function(x))


@pytest.mark.parametrize("wrap", [lambda f: f, tcompile.compile(backend="numpy")])
@pytest.mark.parametrize(
    "code",
    [
        "F.linear(x, x[0], x[0, 0, :3])",
        "F.avg_pool1d(x, 2)",
        "x.repeat_interleave(2)",
        "x.max(0)[0]",
    ],
)
def test_a_write_goes_past_a_results_hook_where_it_does_in_pytorch(code, wrap):
    def gradient(xp, wrap):
        x = normal(xp, 2, 3, 4).requires_grad_()
        y = wrap(eval(f"lambda x: {code}", {"F": xp.nn.functional}))(x)
        y.register_hook(lambda grad: grad * 3)
        y.mul_(2).sum().backward()
        return x.grad

    assert_same(gradient(tcompile, wrap), gradient(torch, lambda f: f))


def resized(xp):
    x = xp.arange(6.0)
    part, turned = x[2:4], x.view(2, 3).t()
    x.resize_(3, 4)[0].mul_(10)
    x.view(-1)[6:] = 7
    part.add_(1)
    return x, part, turned.resize_(5), x[1].resize_(2, 3)


@pytest.mark.long
def test_resizing_on_a_gpu(on_cuda):
    assert_same(resized(tcompile), resized(torch))


def test_resizing_moves_the_views_too():
    assert_same(resized(tcompile), resized(torch))
    shared = tcompile.ones(2)
    array = shared.numpy()
    with pytest.raises(RuntimeError, match="cannot grow"):
        shared.resize_(3)
    assert shared.tolist() == array.tolist()
