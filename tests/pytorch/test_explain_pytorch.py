"""`explain` on PyTorch's own models, against what the back end and eager PyTorch really do."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from architectures import ARCHITECTURES, build
from support import counted
from test_backend_gpu import lent  # noqa: F401
from torch import nn
from twins import compiled

import tcompile
from tcompile.report.summary import PIPE_WIDTH
from tcompile.runtime import events
from tcompile.torch_backend import gpus as bridge


class Net(nn.Module):
    def __init__(self, layers=3, width=32):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(layers)
        )

    def forward(self, x, *, labels=None, keeps_states=False):
        states = []
        for block in self.blocks:
            states.append(x := x + block(x))
        return {"loss": F.cross_entropy(x, labels), "states": states if keeps_states else None}


def batch(rows=64, width=32):
    return torch.randn(rows, width), torch.randint(width, (rows,))


def on_meta(value):
    """Unlike `Module.to`, it keeps weights tied."""
    if isinstance(value, nn.Module):
        memo = {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in value.parameters()}
        return copy.deepcopy(value, memo | {id(x): x.to("meta") for x in value.buffers()})
    return value.to("meta") if isinstance(value, torch.Tensor) else value


def explained(model, *args, **keywords):
    keywords = {name: on_meta(value) for name, value in keywords.items()}
    return tcompile.explain(on_meta(model), *map(on_meta, args), **keywords).to_dict()


def nbytes(tensors):
    return sum(x.numel() * x.element_size() for x in tensors)


def planned(report):
    halves = [graph[half] for graph in report["graphs"] for half in ("forward", "backward")]
    return {tuple((k["name"], k["bytes_read"], k["bytes_written"]) for k in h) for h in halves if h}


def really_run(step):
    regions = []
    with events.listening(lambda event: regions.append(event.facts.get("region"))):
        step()
    plans = [region.plan.launches for region in regions if region is not None]
    return {tuple((x.name, x.work.bytes_read, x.work.bytes_written) for x in p) for p in plans if p}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.long] * (x != "LlamaForCausalLM")) for x in ARCHITECTURES],
)
def test_the_plans_are_those_that_the_back_end_runs(name):
    model, arguments = build(name)
    report = explained(model, **arguments, target="cpu")
    with counted() as rise:
        ran = really_run(lambda: compiled(model, "c")(**arguments).loss.backward())
    assert planned(report) == ran
    assert rise["c"] == sum(len(g["forward"]) + len(g["backward"]) for g in report["graphs"])


@pytest.mark.long
def test_gradient_checkpointing():
    model, arguments = build("LlamaForCausalLM", use_cache=False)
    model.gradient_checkpointing_enable()
    report = explained(model, **arguments, target="cpu")
    assert planned(report) == really_run(lambda: compiled(model, "c")(**arguments).loss.backward())


@pytest.mark.takes_turns(0)
@pytest.mark.one_in(2)
@pytest.mark.parametrize("keeps_states", [False, True])
def test_plans_and_peak_are_those_of_a_gpu(lent, monkeypatch, keeps_states):  # noqa: F811
    live, peak, lend = [0], [0], bridge._lend

    def counting(index, size):
        address, memory = lend(index, size)
        live[0] += size
        peak[0] = max(peak[0], live[0])
        weakref.finalize(memory.untyped_storage(), lambda: live.append(live.pop() - size))
        return address, memory

    monkeypatch.setattr(bridge, "_lend", counting)
    model, (x, labels) = Net(), batch(256)
    report = explained(model, x, labels=labels, keeps_states=keeps_states, optimizer_states=0)

    def step():
        result = compiled(model, "triton")(x, labels=labels, keeps_states=keeps_states)
        result["loss"].backward()

    assert planned(report) == really_run(step)
    working = report["memory"]["peak_bytes"] - nbytes([*model.parameters(), x, labels])
    assert peak[0] == pytest.approx(working, rel=0.05)


def test_parameters_gradients_and_state_are_eagers():
    model, (x, labels) = Net(), batch()
    model.blocks[0].requires_grad_(False)
    model.blocks[2][0].weight = model.blocks[1][0].weight
    memory = tcompile.explain(model, x, labels=labels, target="cpu").to_dict()["memory"]
    optimizer = torch.optim.AdamW(model.parameters())
    model(x, labels=labels)["loss"].backward()
    optimizer.step()
    moments = [s[key] for s in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    assert memory["parameter_bytes"] == nbytes(model.parameters())
    assert memory["gradient_bytes"] == nbytes(p.grad for p in optimizer.state)
    assert memory["optimizer_bytes"] == nbytes(moments)
    assert memory["input_bytes"] == nbytes([x, labels])


@pytest.mark.long
def test_the_budget_that_it_names_fits():
    model, (x, labels) = Net(6), batch(4096)

    def memory(**options):
        return explained(model, x, labels=labels, target="cpu", **options)["memory"]

    room = int(0.8 * memory()["peak_bytes"])
    tight = memory(device_memory=room)
    assert tight["fits"] is False and 0 < tight["fitting_budget"] < 1
    fitted = memory(device_memory=room, memory_budget=tight["fitting_budget"])
    assert fitted["fits"] and fitted["peak_bytes"] == tight["peak_bytes_at_budget"] <= room
    assert memory(device_memory=room // 8)["fitting_budget"] is None


def test_lazy_logits_take_no_memory():
    head = nn.Linear(64, 32000, bias=False, device="meta")
    x, labels = torch.empty(2048, 64, device="meta"), torch.empty(2048, device="meta").long()

    def function(x, labels):
        return {"logits": (logits := head(x)), "loss": F.cross_entropy(logits, labels)}

    whole, lazy = (
        explained(function, x, labels, target="cpu", lazy_outputs=lazy) for lazy in (False, True)
    )
    assert len(lazy["graphs"]) == 1 and lazy["graphs"][0]["rewrites"][0]["fired"]
    assert 4 * lazy["memory"]["peak_bytes"] < 2048 * 32000 * 4 < whole["memory"]["peak_bytes"]


def test_equal_segments_are_shown_once():
    x, labels = batch()
    report = tcompile.explain(Net(6), x, labels=labels, keeps_states=True, target="cpu")
    assert [graph["same_as"] for graph in report.to_dict()["graphs"]] == [
        None,
        None,
        *[1] * 4,
        None,
    ]
    assert "Graph 2 x5" in str(report) and str(report).count("Forward:") == 3


def test_nothing_is_changed_and_a_later_compile_is_as_if_first():
    class Remembers(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.seen, self.last = nn.BatchNorm1d(4), [], None

        def forward(self, x):
            self.last = F.dropout(self.norm(x))
            self.seen.append(self.last)
            return x.add_(1) + self.last

    model, x = Remembers(), torch.randn(8, 4)
    before = copy.deepcopy([model.state_dict(), x, torch.get_rng_state()]), tcompile.stats()
    for rows in range(2, 12):  # more than Dynamo's recompile limit
        assert tcompile.explain(model, x[:rows], target="cpu").to_dict()["graphs"]
    torch.testing.assert_close([model.state_dict(), x, torch.get_rng_state()], before[0])
    assert (model.seen, model.last, model.norm.weight.grad) == ([], None, None)
    assert tcompile.stats() == before[1]
    graphs = []
    torch.compile(model, backend=lambda graph, inputs: graphs.append(inputs) or graph)(x)
    assert len(graphs) == 1 and all(isinstance(x, torch.Tensor) for x in graphs[0])


@pytest.mark.parametrize("device_type", ["cuda", "cpu"])
def test_code_for_a_gpu_needs_none(device_type):
    """CUDA's autocast makes a softmax float32, where the CPU's does not."""
    layer = nn.Linear(16, 16, device="meta")

    def function(x):
        with torch.autocast(device_type, torch.bfloat16):
            y = layer(x.cuda()) + torch.ones(16, dtype=torch.bfloat16, device="cuda")
            return y.softmax(-1) if y.is_cuda else y

    report = tcompile.explain(function, torch.empty(8, 16, device="meta")).to_dict()
    (graph,), types = report["graphs"], {}
    for node in graph["nodes"]:
        types.setdefault(node["primitive"], node["type"])
    assert not report["breaks"] and types["exp"] == "f32[8, 16]"
    assert [n for n in graph["nodes"] if n["op"] == "add"][-1]["type"] == "bf16[8, 16]"
    assert graph["nodes"][0]["name"] in ("x", "layer.weight")


@pytest.mark.long
def test_flex_attention_and_a_users_kernel_need_no_gpu():
    import triton
    import triton.language as tl
    from torch.nn.attention.flex_attention import flex_attention

    @triton.jit
    def doubled(x, out, BLOCK: tl.constexpr):
        places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + places, 2 * tl.load(x + places))

    def function(q, scales):
        doubled[(1,)](scales, out := torch.empty_like(scales), BLOCK=64)
        return flex_attention(q * out, q, q)

    q = torch.empty(2, 4, 128, 64, device="meta", requires_grad=True)
    report = tcompile.explain(function, q, torch.empty(64, device="meta")).to_dict()
    (graph,) = report["graphs"]
    assert not report["breaks"] and "doubled" in [kernel["name"] for kernel in graph["forward"]]
    assert any("attention" in kernel["name"] for kernel in graph["backward"])


def test_it_goes_on_past_breaks_until_a_value_is_needed():
    def function(x):
        y = torch.fft.rfft(x.sin()).abs().cos()
        torch._dynamo.graph_break()
        y = y.exp()
        return y.tanh() if y.sum() > 0 else y

    x = torch.randn(8, 8, requires_grad=True)
    report = tcompile.explain(function, x, target="cpu", device_memory=1e9).to_dict()
    first = function.__code__.co_firstlineno
    assert {x["line"] - first for x in report["breaks"]} >= {2, 4}
    assert [x["line"] - first for x in report["breaks"] if x["ends_report"]] == [4]
    operators = {op for g in report["graphs"] for kernel in g["forward"] for op in kernel["ops"]}
    assert {"sin", "cos", "exp"} <= operators and "tanh" not in operators
    assert report["memory"]["fits"] is None and all(g["backward"] for g in report["graphs"][:2])


def test_a_layer_that_dynamo_leaves_to_eager():
    layer, x = nn.LSTM(8, 8, device="meta"), torch.empty(5, 2, 8, device="meta")
    weights = list(layer.parameters())
    report = tcompile.explain(lambda x: layer(x)[0].sin().sum(), x, target="cpu").to_dict()
    assert "LSTM" in report["breaks"][0]["reason"]
    assert report["memory"]["gradient_bytes"] == nbytes(weights)
    assert all(a is b is c for a, b, c in zip(weights, layer.parameters(), layer._flat_weights))


def test_a_whole_step_ends_at_its_backward():
    model, (x, labels) = Net(1), batch()
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        model(x, labels=labels)["loss"].backward()
        optimizer.step()

    report = tcompile.explain(step, target="cpu").to_dict()
    assert report["graphs"][0]["backward"] and report["breaks"][-1]["ends_report"]
    assert report["memory"]["gradient_bytes"] == nbytes(model.parameters())
    assert all(p.grad is None for p in model.parameters())


def test_a_decorated_module_with_no_tensor_among_its_arguments():
    class Table(nn.Embedding):
        def forward(self, rows):
            return self.weight[:rows] @ self.weight.T

    function = torch.autocast("cpu", torch.bfloat16)(Table(8, 4, device="meta"))
    (graph,) = tcompile.explain(function, 3, target="cpu").to_dict()["graphs"]
    assert graph["nodes"][0]["name"] == "weight"
    assert "bf16[3, 8]" in [node["type"] for node in graph["nodes"]]


def test_bad_arguments():
    model, (x, labels) = Net(1), batch()
    with pytest.raises(TypeError, match="no option 'memory_budgt'; it has 'memory_budget'"):
        tcompile.explain(model, x, memory_budgt=0.5)
    with pytest.raises(ValueError, match="device_memory"):
        tcompile.explain(model, x, device_memory=-1)
    with pytest.raises(RuntimeError, match="same reduction dim"):
        tcompile.explain(model, x[:, :5], labels=labels)


@pytest.mark.long
def test_a_llama_of_eight_billion_parameters(monkeypatch):
    monkeypatch.setenv("COLUMNS", str(PIPE_WIDTH))  # narrower, its lines would wrap
    config = transformers.LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8
    )
    with torch.device("meta"):
        model, ids = transformers.LlamaForCausalLM(config).bfloat16(), torch.zeros(2, 4096).long()
    report = tcompile.explain(model, input_ids=ids, labels=ids)
    memory = report.to_dict()["memory"]
    assert memory["parameter_bytes"] == memory["gradient_bytes"] == 2 * 8_030_261_248
    assert memory["peak_bytes_at_budget"] <= 80e9 < memory["peak_bytes"]
    assert str(report).count("\n") < 300
