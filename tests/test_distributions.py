"""Distributions: densities and their gradients against PyTorch, and samples against the densities."""

import pytest
import torch
from support import assert_same, counted, normal, sampled

import tcompile

# Made from `a` and `b`, of shape [n, 3]; `s` is positive.
MADE = [
    "D.Normal(a, s)",
    "D.normal.Normal(a[0], 2.0).expand((len(a), 3))",
    "D.Laplace(a, s)",
    "D.Uniform(-s, s * 2)",
    "D.LogNormal(a / 4, s / 4)",
    "D.Beta(s, a.exp())",
    "D.Dirichlet(s)",
    "D.Bernoulli(logits=a)",
    "D.Bernoulli(a.sigmoid())",
    "D.Categorical(logits=a)",
    "D.Categorical(s)",
    "D.Categorical(logits=a.masked_fill(torch.arange(3) == 1, -1e8))",
    "D.OneHotCategorical(logits=a)",
    "D.Independent(D.Normal(a, s), 1)",
    "D.MixtureSameFamily(D.Categorical(logits=b), D.Normal(a, s))",
    "D.MixtureSameFamily(D.Categorical(s[:, 0]), D.Independent(D.Normal(a, s), 1))",
    "D.TransformedDistribution(D.Normal(a, 0.5), [D.TanhTransform(), D.AffineTransform(1, 2)])",
    "D.TransformedDistribution(D.Normal(a[0], 1), [D.AffineTransform(b, s), D.SigmoidTransform()])",
    "D.MultivariateNormal(a, b.T @ b + torch.eye(3))",
    "D.MultivariateNormal(a, precision_matrix=s.diag_embed())",
    "D.MultivariateNormal(a, scale_tril=(s.T @ s / len(s)).tril())",
]


def maker(library, code):
    scope = {"torch": library, "D": library.distributions}
    return eval(f"lambda a, b: (lambda s: {code})(b.sigmoid() + 0.5)", scope)


def parameters(library, n=4):
    return [normal(library, n, 3, seed=seed, dtype="float64", grad=True) for seed in (1, 2)]


def describer(library, code, names):
    make, kl = maker(library, code), library.distributions.kl_divergence

    def describe(a, b, value):
        p = make(a, b)
        found = [p.log_prob(value), p.batch_shape, p.event_shape]
        found += [getattr(p, name) for name in ("mean", "stddev") if name in names]
        found += [p.entropy()] if "entropy" in names else []
        return found + ([kl(p, make(b, a))] if "kl" in names else [])

    return describe


def offered(code):
    p, names = maker(tcompile, code)(*parameters(tcompile)), []
    for name, ask in {
        "mean": lambda: p.mean,
        "stddev": lambda: p.stddev,
        "entropy": p.entropy,
        "kl": lambda: tcompile.distributions.kl_divergence(p, p),
    }.items():
        try:
            names += [name] * (ask() is not None)
        except NotImplementedError:
            continue
    return names


def outcome(library, describe, value, n):
    a, b = parameters(library, n)
    found = describe(a, b, library.tensor(value.numpy()))
    total = sum(x.sum() for x in found if getattr(x, "requires_grad", False))
    return found, library.autograd.grad(total, (a, b), materialize_grads=True)


def compare(code, wrap, sizes):
    names = offered(code)
    ours, theirs = wrap(describer(tcompile, code, names)), describer(torch, code, names)
    for n in sizes:
        with torch.random.fork_rng():
            torch.manual_seed(n)
            value = maker(torch, code)(*parameters(torch, n)).sample((2,))
        assert_same(outcome(tcompile, ours, value, n), outcome(torch, theirs, value, n), 1e-8)


@pytest.mark.parametrize("code", MADE)
def test_eager(code):
    compare(code, lambda function: function, [4])


@pytest.mark.parametrize("code", sampled(MADE, 5))
def test_compiled(code):
    whole = "Multivariate" not in code
    compare(code, tcompile.compile(backend="numpy", fullgraph=whole), [4, 4, 5, 6])


@pytest.mark.parametrize("code", MADE)
def test_samples_have_pytorchs_moments(code):
    def moments(library):
        with library.random.fork_rng():
            library.manual_seed(0)
            p = maker(library, code)(*parameters(library, 2))
            drawn = p.sample((2, 2000))
        assert not drawn.requires_grad and p.log_prob(drawn).isfinite().all()
        powers = [drawn.double().flatten(0, 1).numpy() ** k for k in (1, 2)]
        return drawn, [(x.mean(0), x.std(0) / len(x) ** 0.5) for x in powers]

    (ours, found), (theirs, expected) = moments(tcompile), moments(torch)
    assert_same(ours * 0, theirs * 0)
    for (mean, error), (wanted, other_error) in zip(found, expected):
        assert (abs(mean - wanted) <= 4 * (error + other_error)).all()


@pytest.mark.parametrize(
    "code",
    [
        "D.Normal(a, s).cdf(b), D.Normal(a, s).icdf(s - 0.5)",
        "D.Categorical(s).mode, D.OneHotCategorical(s).mode, D.Bernoulli(logits=a.round()).mode",
        "D.MultivariateNormal(a, precision_matrix=s.diag_embed()).covariance_matrix",
    ],
)
def test_what_only_some_have(code):
    assert_same(*[maker(xp, f"({code})")(*parameters(xp)) for xp in (tcompile, torch)])


def test_a_beta_of_small_concentrations_stays_inside_its_support():
    p = tcompile.distributions.Beta(0.01, 0.03)
    with tcompile.random.fork_rng():
        tcompile.manual_seed(0)
        drawn = p.sample((4000,))
    assert p.log_prob(drawn).isfinite().all() and abs(drawn.mean() - 0.25) < 0.03


def test_a_squashed_policy_samples_in_one_graph_as_it_does_eagerly():
    D = tcompile.distributions

    def act(mean, logits):
        p = D.TransformedDistribution(D.Normal(mean, 1.0), D.TanhTransform(cache_size=1))
        action = p.rsample()
        return action, p.log_prob(action), D.Categorical(logits=logits).sample()

    def run(function):
        mean = tcompile.tensor([0.3, 30.0], requires_grad=True)  # the second saturates
        with tcompile.random.fork_rng():
            tcompile.manual_seed(0)
            found = [function(mean, normal(tcompile, 5, 3)) for _ in range(2)]
        assert found[0][1].isfinite().all()
        return found, tcompile.autograd.grad(found[0][1].sum(), mean)

    with counted() as rise:
        assert_same(run(tcompile.compile(act, fullgraph=True, backend="c")), run(act))
    assert rise["fallbacks"] == 0


@pytest.mark.parametrize(
    "code",
    [
        "D.Normal(a, -s)",
        "D.Normal(a * torch.nan, 1)",
        "D.Normal([0.0], 1)",
        "D.Normal(a, s).log_prob(a.T)",
        "D.Uniform(s, -s)",
        "D.Categorical(logits=a * torch.nan)",
        "D.Categorical(s, a)",
        "D.Categorical(s).log_prob(torch.tensor(3))",
        "D.Bernoulli(s * 2)",
        "D.Beta(s, s).log_prob(s * 2)",
        "D.LogNormal(a, s).log_prob(-s)",
        "D.MultivariateNormal(a, -b.T @ b)",
        "D.Independent(D.Normal(a, s), 3)",
    ],
)
def test_bad_values_are_refused(code, monkeypatch):
    # Any earlier use of torch.compile turns PyTorch's checks off.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    for library in (torch, tcompile):
        with pytest.raises(ValueError):
            maker(library, code)(*parameters(library))


def test_kernels_check_parameters_that_no_result_uses_unless_told_not_to():
    @tcompile.compile(fullgraph=True, backend="c")
    def mean(loc, scale, validate):
        return tcompile.distributions.Normal(loc, scale, validate).mean * 2

    one = tcompile.ones(2)
    assert mean(one, one, True).tolist() == mean(one, -one, False).tolist() == [2, 2]
    with pytest.raises(RuntimeError):
        mean(one, -one, True)
