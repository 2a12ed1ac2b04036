"""On a GPU, clipping and an optimizer's step take a few launches, whatever the parameters."""

import gc
import math
import re

import pytest
import torch
from support import assert_same, counted, normal, sampled
from test_optim import CONFIGS

import tcompile as tc
from tcompile.codegen.records import PIECE

SHAPES = [(3, 5), (2 * PIECE + 7,), (1,), (), (PIECE,), (4, 16), (0, 3)]
WAITS = ("cuStreamSynchronize", "cuCtxSynchronize", "cuEventSynchronize", "cuMemcpyDtoHAsync_v2")


def there(xp, x):
    return x.cuda() if xp is tc else x


def parameters(xp, shapes=SHAPES, dtype="float32"):
    made = [normal(xp, *shape, seed=n, dtype=dtype) for n, shape in enumerate(shapes)]
    return [there(xp, x).requires_grad_() for x in made]


def give_gradients(xp, params, seed=0):
    """They are laid out as a backward pass would lay them out."""
    for number, x in enumerate(params):
        values = there(xp, normal(xp, *x.shape, seed=100 * seed + number).to(x.dtype))
        x.grad = values if x.is_contiguous() else xp.empty_like(x).copy_(values)


def in_both(run, tolerance=None):
    assert_same(run(tc), run(torch), tolerance)


@pytest.mark.parametrize("config", sampled(CONFIGS, 10, ids=lambda c: "-".join([c[0], *c[1]])))
def test_every_optimizer_takes_pytorchs_steps(config, cuda):
    def run(xp):
        params = parameters(xp)
        groups = [{"params": params[:4]}, {"params": params[4:], "lr": 0.05}]
        optimizer = getattr(xp.optim, config[0])(groups, **config[1])
        scheduler = xp.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(4):
            give_gradients(xp, params, step)
            params[step].grad = None  # so their counts of steps differ
            optimizer.step()
            scheduler.step()
        return params, optimizer.state_dict()

    in_both(run, 1e-4)


@pytest.mark.parametrize("count", [10, 60, pytest.param(1000, marks=pytest.mark.long)])
def test_a_step_takes_five_launches_and_never_waits(count, library):
    params = parameters(tc, [(1 + n % 40,) for n in range(count)])
    optimizer = tc.optim.AdamW(params)
    for step in range(3):
        give_gradients(tc, params)
        optimizer.param_groups[0]["lr"] *= 0.9
        library.calls.clear()
        with counted() as rise:
            tc.nn.utils.clip_grad_norm_(params, 1.0 + step)
            optimizer.step()
            optimizer.zero_grad()
        # The first step also fills the three parts of the state.
        assert library.calls["cuLaunchKernel"] == rise["triton"] == (5 if step else 8)
        assert not any(library.calls[name] for name in WAITS)
        assert step == 0 or rise["graphs_compiled"] == 0
    assert [optimizer.state[x]["step"].item() for x in params[::9]] == [3] * len(params[::9])


def test_tables_are_uploaded_only_when_a_tensor_has_moved(library):
    params = parameters(tc, [(5,), (40,)])
    optimizer = tc.optim.SGD(params, lr=1)
    give_gradients(tc, params)
    for is_moved in (True, False, True, False):
        for x in params:
            x.grad = x.grad.clone() if is_moved else x.grad.detach()
        library.calls.clear()
        optimizer.step()
        assert library.calls["cuMemcpyHtoDAsync_v2"] == is_moved


def test_aligned_tensors_move_128_bits_at_a_time(library):
    for dtype in ("float32", "bfloat16"):
        params = parameters(tc, [(64,)], dtype)
        give_gradients(tc, params)
        tc.nn.utils.clip_grad_norm_(params, 1.0)
        tc.optim.AdamW(params).step()
    over_pieces = [ptx for ptx in library.ptx.values() if re.search(r"entry foreach_\w+", ptx)]
    wide = [ptx for ptx in over_pieces if re.search(r"(ld|st)\.global\.v4\.b32", ptx)]
    # The fill, the norm, the scaling and the update for each dtype, and two kernels for the step count.
    assert (len(wide), len(over_pieces)) == (8, 10)
    assert (
        max(ptx.count("ld.global.v4.b32") for ptx in wide) == 8
    )  # twice from each of four tensors


def odd_parameters(xp):
    whole = there(xp, normal(xp, 400))
    image = there(xp, normal(xp, 2, 3, 4, 5)).contiguous(memory_format=xp.channels_last)
    kernel = there(xp, normal(xp, 4, 3, 1, 1)).contiguous(memory_format=xp.channels_last)
    views = [whole[1:65], whole[65:98], whole[128:160].view(4, 8).t(), whole[200:300:2]]
    others = [there(xp, normal(xp, 33, dtype="float64")), normal(xp, 6)]
    return whole, [x.requires_grad_() for x in (*views, image, kernel, *others)]


def test_views_layouts_dtypes_and_devices_mix(cuda):
    def run(xp):
        whole, params = odd_parameters(xp)
        optimizer, norms = xp.optim.Adam(params, lr=0.1), []
        for step in range(2):
            give_gradients(xp, params[:-1], step)
            params[-1].grad = normal(xp, 6, seed=step)
            if step:
                params[4].grad = params[4].grad.contiguous()  # unlike its parameter
            norms.append(xp.nn.utils.clip_grad_norm_(params, 2.0))
            optimizer.step()
        moments = [optimizer.state[x]["exp_avg"] for x in params]
        return whole, params, norms, moments, moments[4].stride()

    in_both(run, 1e-5)


def test_channels_last_and_unaligned_parameters_share_the_launch(cuda):
    _, params = odd_parameters(tc)
    params = [*params[:3], *params[4:6]]
    give_gradients(tc, params)
    with counted() as rise:
        tc.optim.SGD(params, lr=0.5).step()
    assert rise["triton"] == 1


def test_half_types_are_rounded_once_as_on_the_cpu(cuda):
    found = []
    for device in ("cuda", "cpu"):
        params = [normal(tc, n, dtype="bfloat16").to(device).requires_grad_() for n in (32, 77)]
        optimizer = tc.optim.AdamW(params, lr=0.1)
        for step in range(2):
            for x in params:
                x.grad = normal(tc, *x.shape, seed=1 + step, dtype="bfloat16").to(device)
            optimizer.step()
        found.append([x.tolist() for x in params])
    assert found[0] == found[1]


@pytest.mark.filterwarnings("ignore:.*(twice|duplicate)")
def test_rows_that_share_memory_take_turns(cuda):
    def run(xp):
        whole = there(xp, normal(xp, 96))
        twice, apart = parameters(xp, [(32,), (16,)])
        params = [whole[:64].requires_grad_(), whole[32:].requires_grad_(), twice, apart, twice]
        optimizer = xp.optim.SGD(params, lr=0.5, weight_decay=0.5, foreach=False)
        give_gradients(xp, params)
        norm = xp.nn.utils.clip_grad_norm_(params, 1.0, foreach=False)
        optimizer.step()
        return whole, twice, apart, norm

    in_both(run)


def test_rows_come_to_share_memory_and_part_again(cuda):
    def run(xp):
        first, second, _ = params = parameters(xp, [(3 * PIECE,)] * 3)
        optimizer = xp.optim.SGD(params, lr=0.5, foreach=False)
        give_gradients(xp, params)
        for is_tied in (False, True, False):
            second.data = first.data if is_tied else second.data.clone()
            with counted() as rise:
                optimizer.step()
            assert xp is torch or rise["triton"] == (3 if is_tied else 1)
        return params

    in_both(run)


def test_a_rate_is_a_tensor_anywhere_even_among_the_parameters(cuda):
    for device in ("cpu", "cuda"):
        (x,), rate = parameters(tc, [(3 * PIECE,)]), tc.tensor([0.5], device=device)
        optimizer, expected = tc.optim.SGD([x], lr=rate), x.detach().cpu() - 0.75
        x.grad = tc.ones_like(x)
        for _ in range(2):
            optimizer.step()
            rate.mul_(0.5)
        assert_same(x, expected)
    optimizer.param_groups[0]["lr"] = x.detach()[PIECE]
    optimizer.step()
    assert_same(x, expected - expected[PIECE])


CHANGES = {
    "data": lambda xp, x, optimizer: setattr(x, "data", x.data * 2),
    "offset": lambda xp, x, optimizer: setattr(x, "data", x.neighbour),
    "layout": lambda xp, x, optimizer: setattr(x, "data", x.data.t()),
    "moment": lambda xp, x, optimizer: optimizer.state[x].update(exp_avg=xp.ones_like(x)),
    "count": lambda xp, x, optimizer: optimizer.state[x]["step"].add_(5),
    "state": lambda xp, x, optimizer: optimizer.state.pop(x),
    "order": lambda xp, x, optimizer: optimizer.param_groups[0]["params"].reverse(),
    "dropped": lambda xp, x, optimizer: optimizer.param_groups[0]["params"].pop(),
    "decay": lambda xp, x, optimizer: optimizer.param_groups[0].update(weight_decay=0),
    "loaded": lambda xp, x, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_seen(change, cuda):
    def run(xp):
        whole = there(xp, normal(xp, 8, 4))
        params = [*parameters(xp, [(4, 4), (4, 4)]), whole[:4].detach().requires_grad_()]
        params[-1].neighbour = whole[4:]
        optimizer = xp.optim.AdamW(params, lr=0.1, weight_decay=0.5)
        give_gradients(xp, params)
        for step in range(3):
            if step == 2:
                CHANGES[change](xp, params[-1], optimizer)
            optimizer.step()
        return whole, params, [optimizer.state[x] for x in params]

    in_both(run, 1e-5)


def test_each_write_is_counted_and_checked(cuda):
    params = parameters(tc, [(5,), (6,)])
    optimizer = tc.optim.Adam(params)
    give_gradients(tc, params)
    loss = (params[0] * params[0]).sum()
    for step in (1, 2):
        tc.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        changed = [params[1], params[1].grad, *optimizer.state[params[1]].values()]
        assert [x._version for x in changed] == [step] * 5
    with pytest.raises(RuntimeError, match="in place"):
        loss.backward()
    with tc.inference_mode():
        params[0].grad = params[0].grad.clone()
    with pytest.raises(RuntimeError, match="inference"):
        tc.nn.utils.clip_grad_value_(params, 1.0)


def test_a_compiled_backward_keeps_the_values_that_a_step_changes(cuda):
    def run(xp, wrap):
        (x,) = parameters(xp, [(40,)])
        optimizer = xp.optim.SGD([x], lr=1)
        give_gradients(xp, [x])
        optimizer.step()
        loss = wrap(lambda x: (x + 1).exp().sum())(x)
        optimizer.step()
        return xp.autograd.grad(loss, x)

    assert_same(run(tc, tc.compile), run(torch, lambda function: function))


def test_nothing_is_kept_of_what_the_user_lets_go(library):
    before = tc.cuda.memory_allocated()
    params = parameters(tc, [(50_000,), (7,)])
    optimizer, alone = tc.optim.AdamW(params), tc.cuda.memory_allocated()
    give_gradients(tc, params)
    tc.nn.utils.clip_grad_norm_(params, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    optimizer.state.clear()
    assert tc.cuda.memory_allocated() - alone < 4096  # the tables
    del params, optimizer
    gc.collect()
    assert tc.cuda.memory_allocated() == before


def test_steps_follow_the_current_stream(library):
    (x,) = params = [tc.zeros(40, device="cuda", requires_grad=True)]
    optimizer, side = tc.optim.SGD(params, lr=1), tc.cuda.Stream()
    x.grad = tc.ones_like(x)
    library.lazy = True
    optimizer.step()
    side.wait_stream(tc.cuda.current_stream())
    with tc.cuda.stream(side):
        optimizer.step()
    optimizer.zero_grad()
    junk = tc.full((40,), 100.0, device="cuda")  # it must not get the gradient's memory yet
    assert junk.sum().item() == 4000
    side.synchronize()
    assert x.tolist() == [-2] * 40


def test_parameters_on_two_gpus(library):
    def run(xp):
        devices = ["cuda:0", "cuda:1"] * 2 if xp is tc else ["cpu"] * 4
        params = [normal(xp, 9, seed=n).to(at).requires_grad_() for n, at in enumerate(devices)]
        for x in params:
            x.grad = x.detach() * 3
        norm = xp.nn.utils.clip_grad_norm_(params, 1.0)
        xp.optim.SGD(params, lr=0.5).step()
        return params, norm

    in_both(run)


@pytest.mark.parametrize("order", sampled([2, math.inf, 0, 1, 3.5, -math.inf, -1], 4))
def test_norms_of_any_order(order, cuda):
    def run(xp):
        params = parameters(xp, SHAPES[:-1])
        give_gradients(xp, params)
        norm = xp.nn.utils.clip_grad_norm_(params, 0.5, order)
        return norm, [x.grad for x in params], xp.nn.utils.get_total_norm(params, order)

    in_both(run, 1e-4)


def test_a_norm_repeats_and_has_its_gradients_dtype(cuda):
    halves = parameters(tc, [(3 * PIECE + 1,), (9,)], "float16")
    first, second = (tc.nn.utils.get_total_norm(halves) for _ in range(2))
    exact = tc.cat([x.detach().cpu().double() for x in halves]).norm()
    assert first.dtype is tc.float16 and first.item() == second.item() == exact.half().item()
    assert not first.requires_grad
    assert tc.nn.utils.get_total_norm(halves + parameters(tc, [(2,)])).dtype is tc.float32


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_gradients_that_are_not_finite(bad, cuda):
    def run(xp):
        params = parameters(xp, [(PIECE + 3,), (4,)])
        give_gradients(xp, params)
        params[0].grad[-1] = bad
        with pytest.raises(RuntimeError):
            xp.nn.utils.clip_grad_norm_(params, 1.0, error_if_nonfinite=True)
        xp.nn.utils.clip_grad_value_(params[1], 0.3)
        clamped = params[1].grad.clone()
        return clamped, xp.nn.utils.clip_grad_norm_(params, 1.0), [x.grad for x in params]

    in_both(run)


def test_clamping_and_zeroing_are_a_launch_each(cuda):
    params = parameters(tc, [(3,), (PIECE + 1,), (4, 4)])
    give_gradients(tc, params)
    expected = [x.grad.cpu().clamp(-0.25, 0.25) for x in params]
    with counted() as rise:
        tc.nn.utils.clip_grad_value_(params, 0.25)
    assert_same([x.grad for x in params], expected)
    grads = [x.grad for x in params]
    with counted() as more:
        tc.optim.SGD(params).zero_grad(set_to_none=False)
    assert all(x.grad is grad and not grad.cpu().any() for x, grad in zip(params, grads))
    assert rise["triton"] == more["triton"] == 1


def test_a_scaler_skips_steps_without_waiting(library):
    def run(xp):
        params, seen = parameters(xp, [(5,), (PIECE + 9,), (3, 3)]), []
        optimizer = xp.optim.Adam(params, lr=0.1)
        scaler = xp.amp.GradScaler("cuda" if xp is tc else "cpu", 4.0, growth_interval=2)
        scaler.scale(params[0])
        for step in range(6):
            give_gradients(xp, params, step)
            if step in (0, 3):
                params[1].grad[-1] = math.inf
            library.calls.clear()
            scaler.step(optimizer)
            scaler.update()
            if xp is tc and step > 1:  # until there is state, it must know whether to make some
                assert not any(library.calls[name] for name in WAITS)
                assert library.calls["cuLaunchKernel"] == 5
            seen.append((scaler.state_dict(), len(optimizer.state)))
        return params, seen, optimizer.state_dict()

    in_both(run, 1e-5)
