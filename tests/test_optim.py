"""Optimizers and schedulers take PyTorch's steps, and share its state dicts."""

import copy
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from support import assert_same, counted, normal, sampled

import tcompile as tc

SHAPES = [(3, 4), (5,), ()]
CONFIGS = [
    ("SGD", dict(lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1)),
    ("SGD", dict(lr=0.1)),
    ("AdamW", dict(lr=0.1, fused=False)),
    ("SGD", dict(lr=0.1, momentum=0.9, nesterov=True, maximize=True)),
    ("Adam", dict(lr=0.1, amsgrad=True, weight_decay=0.1, maximize=True, betas=(0.5, 0.6))),
    ("Adam", dict(lr=0.1, foreach=True)),
    ("RMSprop", dict(momentum=0.5, centered=True, weight_decay=0.1)),
    ("RMSprop", dict(alpha=0.5)),
    ("Adagrad", dict(lr=0.1, lr_decay=0.2, initial_accumulator_value=0.5)),
    ("Adam", dict(lr=0.1, weight_decay=0.3, decoupled_weight_decay=True)),
    ("Adamax", dict(lr=0.1, weight_decay=0.1)),
    ("NAdam", dict(lr=0.1, weight_decay=0.1, decoupled_weight_decay=True)),
    ("Adadelta", dict(rho=0.5, eps=1e-2)),
    ("RAdam", dict(lr=0.1, weight_decay=0.1)),
    ("NAdam", dict(lr=0.1, momentum_decay=0.5)),
]


def parameters(xp, shapes=SHAPES, dtype="float32"):
    return [normal(xp, *shape, seed=n, dtype=dtype, grad=True) for n, shape in enumerate(shapes)]


def take_steps(xp, optimizer, steps, scheduler=None):
    """Each parameter has no gradient in one step out of four."""
    params = [x for group in optimizer.param_groups for x in group["params"]]
    for step in steps:
        for number, x in enumerate(params):
            grad = normal(xp, *x.shape, seed=10 * step + number).to(x.dtype)
            x.grad = grad if (step + number) % 4 else None
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return params


def through_a_file(source, target, value):
    file = io.BytesIO()
    source.save(value, file)
    file.seek(0)
    return target.load(file)


@pytest.mark.parametrize("config", sampled(CONFIGS, 4, ids=lambda c: "-".join([c[0], *c[1]])))
def test_steps_and_state_match_and_resume_in_the_other_library(config):
    def make(xp, params):
        groups = [{"params": params[:2]}, {"params": params[2], "lr": 0.05}]
        return getattr(xp.optim, config[0])(groups, **config[1])

    results = {}
    for xp, other in (tc, torch), (torch, tc):
        first = make(xp, parameters(xp))
        params = take_steps(xp, first, range(5))
        second = make(other, through_a_file(xp, other, params))
        second.load_state_dict(through_a_file(xp, other, first.state_dict()))
        results[xp] = params, first.state_dict(), take_steps(other, second, range(5, 11))
    assert_same(results[tc], results[torch], 1e-4)


def test_a_schedule_and_changing_gradients_recompile_nothing():
    shapes = [(2, n) for n in range(2, 12)] + [(7,), (2, 3, 4)]
    params, rng = parameters(tc, shapes), np.random.default_rng(0)
    optimizer = tc.optim.AdamW(params)
    scheduler = tc.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=40)
    with counted() as rise:
        for _ in range(30):
            for x in params:
                x.grad = tc.ones_like(x) if rng.random() < 0.5 else None
            optimizer.step()
            scheduler.step()
    assert rise["graphs_compiled"] <= 2 and rise["fallbacks"] == rise["graph_breaks"] == 0
    for x in params:
        x.grad = tc.ones_like(x)
    with counted() as rise:
        optimizer.step()
    assert len(params) <= rise["c"] <= 2 * len(params)  # the step count has a kernel of one element


def test_odd_layouts_shared_memory_and_half_types():
    def run(xp, dtype):
        whole = normal(xp, 6, 4).to(dtype)
        params = [
            whole[:2],
            whole[2:, ::2],
            normal(xp, 3, 2).t().to(dtype),
            xp.zeros(0),
            xp.ones(2),
        ]
        optimizer = xp.optim.Adam([x.requires_grad_() for x in params], lr=0.1)
        take_steps(xp, optimizer, range(4))
        params[-1].grad = params[-1].detach()
        optimizer.step()
        return whole.double(), params[2].double(), params[-1]

    assert_same(run(tc, tc.float64), run(torch, torch.float64), 1e-6)
    assert_same(run(tc, tc.bfloat16), run(torch, torch.float64), 2e-2)


def test_a_step_is_an_in_place_change_for_autograd():
    (x,) = parameters(tc, [(3,)])
    optimizer = tc.optim.SGD([x], lr=0.1)
    for _ in range(2):
        loss = (x * x).sum()
        loss.backward(retain_graph=True)
        optimizer.step()
        with pytest.raises(RuntimeError):
            loss.backward()


@pytest.mark.parametrize("rate_is_tensor", [False, True])
@pytest.mark.parametrize("config", sampled(CONFIGS[2:] + CONFIGS[:2], 13, ids=lambda c: c[0]))
def test_inside_a_compiled_step(config, rate_is_tensor):
    def run(xp, wrap):
        params, options = parameters(xp, SHAPES[:2]), dict(config[1], foreach=False)
        options["lr"] = xp.tensor(0.1) if rate_is_tensor else 0.1
        optimizer = getattr(xp.optim, config[0])(params, **options)
        scheduler = xp.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

        def step(x):
            sum((p * x).sin().sum() for p in params).backward()
            optimizer.step()
            optimizer.zero_grad()

        step = wrap(step)
        for number in range(7):
            step(normal(xp, seed=number))
            scheduler.step()
        return params

    with counted() as rise:
        got = run(tc, tc.compile(fullgraph=True))
    assert_same(got, run(torch, lambda step: step), 1e-4)
    assert rise["graphs_compiled"] <= 2 and rise["graph_breaks"] == rise["fallbacks"] == 0


def test_a_subclass_with_hooks_names_and_a_closure():
    def run(xp):
        class Signed(xp.optim.Optimizer):
            def __init__(self, params):
                super().__init__(params, {"lr": 0.1})

            @xp.no_grad()
            def step(self, closure=None):
                for x in self.param_groups[0]["params"]:
                    self.state[x]["count"] = self.state[x].get("count", 0) + 1
                    x.sub_(x.grad.sign(), alpha=self.param_groups[0]["lr"])

        params, seen = parameters(xp), []
        for cls in Signed, xp.optim.AdamW:
            optimizer = cls(zip("abc", params))

            def closure():
                loss = sum(x.square().sum() for x in params)
                loss.backward()
                return loss

            closure()
            handle = optimizer.register_step_pre_hook(
                lambda o, args, kwargs: seen.append(len(args))
            )
            optimizer.register_step_post_hook(lambda *given: seen.append("after"))
            seen.append(optimizer.step(closure))
            handle.remove()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            seen.append([optimizer.state_dict(), repr(optimizer), [x.grad.clone() for x in params]])
        return params, seen

    assert_same(run(tc), run(torch))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alone(duplicate):
    optimizer = tc.optim.AdamW(parameters(tc), lr=0.1)
    take_steps(tc, optimizer, range(3))
    twin = duplicate(optimizer)
    expected = [x.detach().clone() for x in take_steps(tc, optimizer, range(3, 6))]
    assert_same(take_steps(tc, twin, range(3, 6)), expected)


def test_loading_copies_and_takes_older_states():
    optimizer, fresh = (tc.optim.AdamW(parameters(tc)) for _ in range(2))
    take_steps(tc, optimizer, range(1, 3))
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][0]["step"] = 2
    del state["param_groups"][0]["maximize"]
    fresh.load_state_dict(state)
    take_steps(tc, fresh, [1])
    assert fresh.state_dict()["state"][0]["step"].item() == 3
    assert_same(state["state"][1], optimizer.state_dict()["state"][1])


MISUSES = [
    lambda o, p: o.SGD(p[0]),
    lambda o, p: o.SGD([]),
    lambda o, p: o.SGD([p[0] * 2]),
    lambda o, p: o.SGD([1.0]),
    lambda o, p: o.SGD([{"params": set(p)}]),
    lambda o, p: o.SGD([{"params": p}, {"params": p[:1]}]),
    lambda o, p: o.SGD([("a", p[0]), p[1]]),
    lambda o, p: o.SGD(p, lr=-1),
    lambda o, p: o.SGD(p, nesterov=True),
    lambda o, p: o.Adam(p, betas=(0.9, 1.0)),
    lambda o, p: o.Adam(p).load_state_dict(o.Adam(p[:1]).state_dict()),
    lambda o, p: o.lr_scheduler.StepLR(p, 1),
    lambda o, p: o.lr_scheduler.StepLR(o.SGD(p), 1, last_epoch=3),
    lambda o, p: o.lr_scheduler.LambdaLR(o.SGD(p), [abs, abs]),
    lambda o, p: o.lr_scheduler.OneCycleLR(o.SGD(p), 0.1),
    lambda o, p: o.lr_scheduler.OneCycleLR(o.Adagrad(p), 0.1, 10),
    lambda o, p: o.lr_scheduler.SequentialLR(o.SGD(p), [o.lr_scheduler.LinearLR(o.SGD(p))], []),
]


@pytest.mark.parametrize("misuse", MISUSES)
def test_errors_have_pytorchs_class(misuse):
    with pytest.raises(Exception) as expected:
        misuse(torch.optim, parameters(torch))
    with pytest.raises(expected.type):
        misuse(tc.optim, parameters(tc))


class Decay:
    def __init__(self):
        self.rate = 0.9

    def __call__(self, step):
        return self.rate**step


SCHEDULES = {
    "lambda": lambda s, o: s.LambdaLR(o, [lambda n: 1 / (n + 1), Decay()]),
    "multiplicative": lambda s, o: s.MultiplicativeLR(o, lambda n: 0.9),
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "multistep": lambda s, o: s.MultiStepLR(o, [2, 9, 9]),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "constant": lambda s, o: s.ConstantLR(o, 0.25, 9),
    "linear": lambda s, o: s.LinearLR(o, 0.1, 0.8, 12),
    "polynomial": lambda s, o: s.PolynomialLR(o, 12, 2),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 5, 0.01),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 2, 2, 0.01),
    "cyclic": lambda s, o: s.CyclicLR(o, 0.01, [0.1, 0.2], 2, 3, "triangular2"),
    "cyclic-exp": lambda s, o: s.CyclicLR(o, 0.01, 0.1, 3, mode="exp_range", gamma=0.9),
    "cyclic-own": lambda s, o: s.CyclicLR(o, 0.01, 0.1, 3, scale_fn=Decay()),
    "onecycle": lambda s, o: s.OneCycleLR(o, [0.1, 0.2], epochs=4, steps_per_epoch=5),
    "onecycle-3": lambda s, o: s.OneCycleLR(o, 0.1, 20, anneal_strategy="linear", three_phase=True),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, patience=1, cooldown=2, factor=0.5, min_lr=0.02),
    "plateau-max": lambda s, o: s.ReduceLROnPlateau(o, "max", 0.5, 2, 0.1, "abs"),
    "chained": lambda s, o: s.ChainedScheduler([s.LinearLR(o), s.CosineAnnealingLR(o, 30)]),
    "sequential": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1), s.CosineAnnealingLR(o, 6), s.StepLR(o, 2)], [5, 11]
    ),
    "swa": lambda s, o: (tc if s is tc.optim.lr_scheduler else torch).optim.swa_utils.SWALR(
        o, 0.02, 12
    ),
}


def scheduled(xp, name, kind="SGD"):
    optimizer = getattr(xp.optim, kind)([{"params": x} for x in parameters(xp)[:2]], lr=0.1)
    return optimizer, SCHEDULES[name](xp.optim.lr_scheduler, optimizer)


def follow(optimizer, scheduler, steps, jump=False):
    seen = []
    for step in steps:
        optimizer.step()
        on_plateau = type(scheduler).__name__ == "ReduceLROnPlateau"
        scheduler.step(*[abs(step - 3.0)] if on_plateau else [step] * jump)
        seen += [scheduler.get_last_lr(), copy.deepcopy(optimizer.state_dict()["param_groups"])]
    return seen


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_match_and_resume_in_the_other_library(name, kind):
    expected = follow(*scheduled(torch, name, kind), range(18))
    for xp, other in (tc, torch), (torch, tc):
        first, second = scheduled(xp, name, kind), scheduled(other, name, kind)
        seen = follow(*first, range(7))
        for source, target in zip(first, second):
            target.load_state_dict(through_a_file(xp, other, source.state_dict()))
        assert_same(seen + follow(*second, range(7, 18)), expected, 1e-9)


@pytest.mark.parametrize("name", list(SCHEDULES)[:15])
def test_jumping_to_an_epoch(name):
    epochs = [3, 1, 9, 14] + [6.5, 0.25] * (name == "restarts")
    with warnings.catch_warnings(action="ignore"):
        got, expected = (follow(*scheduled(xp, name), epochs, jump=True) for xp in (tc, torch))
    assert_same(got, expected, 1e-9)


def test_a_scheduler_that_steps_first_warns():
    with pytest.warns(UserWarning, match="before optimizer.step"):
        scheduled(tc, "step")[1].step()


@pytest.mark.parametrize("ema", [False, True])
def test_averaged_model(ema):
    def run(xp):
        swa = xp.optim.swa_utils
        model = xp.nn.Sequential(xp.nn.Linear(3, 2), xp.nn.BatchNorm1d(2))
        averaged = swa.AveragedModel(
            model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.7) if ema else None
        )
        for seed in range(3):
            for x in model.parameters():
                x.data.copy_(normal(xp, *x.shape, seed=seed))
            averaged.update_parameters(model)
        swa.update_bn([(normal(xp, 5, 3, seed=seed), None) for seed in range(3)], averaged)
        return dict(averaged.state_dict())

    assert_same(run(tc), run(torch))


@pytest.mark.parametrize("lr", [0.01, 1, 30])
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_visits_pytorchs_points(search, lr):
    def run(xp):
        (x, y, unused), losses = parameters(xp, [(3,), (3,), ()], "float64"), []
        options = dict(max_iter=6, history_size=4, line_search_fn=search)
        optimizer = xp.optim.LBFGS([x, y, unused], lr if search else lr / 100, **options)

        def closure():
            optimizer.zero_grad()
            loss = ((1 - x) ** 2 + 10 * (y - x**2) ** 2).sum()
            loss.backward()
            losses.append(loss.item())
            return loss

        return [optimizer.step(closure) for _ in range(4)], losses, x, y

    assert_same(run(tc), run(torch), 1e-6)
