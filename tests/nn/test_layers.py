"""Each layer beside PyTorch's, with PyTorch's state dict loaded: eager, and compiled as one graph."""

import copy
import pickle

import pytest
import torch
from support import assert_same, counted, dtype_name, is_tensor, normal, sampled

import tcompile

pytestmark = pytest.mark.filterwarnings("ignore")

IMAGE, SEQUENCE, ROWS = "m(x(2, 4, 6, 5))", "m(x(3, 2, 4))", "m(x(3, 4))"
PAIR, LABELLED = "m(x(3, 4), y(3, 4))", "m(x(3, 4), ids([0, 3, 1]))"
PADDING = "key_padding_mask=ids([[0, 0, 1], [0, 0, 0]]).bool()"
CAUSAL = "nn.Transformer.generate_square_subsequent_mask(3)"
ACTIVATIONS = """
    CELU(0.5) ELU(0.5) GELU() GLU() Hardshrink() Hardsigmoid() Hardswish() Hardtanh(-0.5) Identity(3)
    LeakyReLU(0.2) LogSigmoid() LogSoftmax(1) Mish() PReLU(4) ReLU() ReLU6() SELU() SiLU() Sigmoid()
    Softmax(0) Softmin(1) Softplus(2) Softshrink() Softsign() Tanh() Tanhshrink() Threshold(0.1,2)
    RReLU().eval() Dropout().eval() AlphaDropout(0) Dropout1d(1.0)
"""
CASES = [
    *[(f"nn.{layer}", ROWS) for layer in ACTIVATIONS.split()],
    ("nn.Linear(4, 2)", ROWS),
    ("nn.Bilinear(4, 4, 2)", PAIR),
    ("nn.Embedding(5, 3, padding_idx=-1)", "m(ids([[4, 1], [1, 0]]))"),
    ("nn.EmbeddingBag(5, 3)", "m(ids([4, 1, 1, 0]), ids([0, 3]))"),
    ("nn.Conv1d(2, 4, 2, padding='same', padding_mode='circular', dilation=3)", SEQUENCE),
    ("nn.Conv2d(4, 6, (3, 2), 2, 1, groups=2, bias=False, padding_mode='reflect')", IMAGE),
    ("nn.Conv3d(2, 3, 2)", IMAGE),
    ("nn.ConvTranspose1d(2, 3, 3, 2, 1, 1)", SEQUENCE),
    ("nn.ConvTranspose2d(4, 2, 3, 2, 1, groups=2)", "m(x(1, 4, 3, 3), output_size=(6, 5))"),
    *[
        (f"nn.{layer}", IMAGE)
        for layer in (
            *("MaxPool2d(3, 2, 1, return_indices=True)", "AvgPool2d(2, ceil_mode=True)"),
            *(
                "MaxPool3d(2)",
                "AdaptiveAvgPool2d((2, 3))",
                "AdaptiveMaxPool2d(2)",
                "LPPool2d(2, 2)",
            ),
            *("Flatten()", "Unflatten(2, (3, 2))", "PixelShuffle(2)", "Unfold(2)", "Softmax2d()"),
            *("Upsample(scale_factor=2, mode='bilinear')", "UpsamplingNearest2d(7)"),
            *("ZeroPad2d(1)", "ConstantPad1d((1, 2), 3.0)", "ReflectionPad2d((1, 2, 0, 1))"),
            *("ReplicationPad3d(1)", "CircularPad2d(2)", "ChannelShuffle(2)", "GroupNorm(2, 4)"),
            *("BatchNorm2d(4)", "BatchNorm2d(4, momentum=None)", "BatchNorm2d(4).eval()"),
            *(
                "BatchNorm2d(4, affine=False, track_running_stats=False).eval()",
                "InstanceNorm2d(4)",
            ),
            *("InstanceNorm2d(4, affine=True, track_running_stats=True)", "InstanceNorm3d(2)"),
            *("LayerNorm((6, 5))", "RMSNorm(5)", "LocalResponseNorm(2)"),
        )
    ],
    ("nn.BatchNorm1d(4)", ROWS),
    ("nn.RNNCell(4, 3, nonlinearity='relu')", ROWS),
    ("nn.GRUCell(4, 3, bias=False)", "m(x(4), y(3))"),
    ("nn.LSTMCell(4, 3)", "m(x(2, 4), (y(2, 3), x(2, 3)))"),
    ("nn.RNN(4, 3, 2, 'relu', batch_first=True)", SEQUENCE),
    ("nn.GRU(4, 3, 2, bidirectional=True)", "m(x(3, 4), y(4, 3))"),
    ("nn.LSTM(4, 3, 2, proj_size=2, bidirectional=True)", SEQUENCE),
    ("nn.LSTM(4, 3)", "m(x(3, 2, 4), (x(1, 2, 3), y(1, 2, 3)))"),
    ("nn.MultiheadAttention(4, 2)", f"m(*[x(3, 2, 4)] * 3, {PADDING})"),
    (
        "nn.MultiheadAttention(4, 2, bias=False)",
        "m(x(2, 4), y(3, 4), x(3, 4), attn_mask=y(2, 2, 3))",
    ),
    (
        "nn.MultiheadAttention(4, 2, 0, True, True, True, 3, 5, True)",
        f"m(x(2, 2, 4), x(2, 3, 3), x(2, 3, 5), {PADDING}, average_attn_weights=False)",
    ),
    ("nn.TransformerEncoderLayer(4, 2, 8, 0, 'gelu')", f"m(x(3, 2, 4), {CAUSAL}, is_causal=True)"),
    (
        "nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), 2)",
        f"m(x(2, 3, 4), src_{PADDING})",
    ),
    (
        "nn.Transformer(4, 2, 1, 1, 8, 0, norm_first=True)",
        f"m(x(3, 2, 4), y(3, 2, 4), tgt_mask={CAUSAL}, memory_{PADDING})",
    ),
    *[
        (f"nn.{layer}", PAIR)
        for layer in (
            *("L1Loss()", "MSELoss(size_average=False)", "SmoothL1Loss(beta=2)", "HuberLoss()"),
            *("KLDivLoss(log_target=True)", "PoissonNLLLoss()", "SoftMarginLoss(reduce=False)"),
            *("BCEWithLogitsLoss(y(4), pos_weight=y(3, 4))", "MultiLabelSoftMarginLoss()"),
            *("HingeEmbeddingLoss()", "CosineSimilarity(0)", "PairwiseDistance(1)"),
        )
    ],
    ("nn.BCELoss()", "m(x(3).sigmoid(), y(3).sigmoid())"),
    ("nn.CrossEntropyLoss(y(4).abs(), ignore_index=3, label_smoothing=0.1)", LABELLED),
    ("nn.NLLLoss(reduction='none')", LABELLED),
    ("nn.MultiMarginLoss()", LABELLED),
    ("nn.GaussianNLLLoss()", "m(x(3), y(3), 0.5)"),
    ("nn.MarginRankingLoss(0.5)", "m(x(3), y(3), y(3).sign())"),
    ("nn.CosineEmbeddingLoss()", "m(x(2, 3), y(2, 3), ids([1, -1]))"),
    ("nn.TripletMarginLoss()", "m(x(2, 3), y(2, 3), y(1, 3))"),
    (
        "nn.TripletMarginWithDistanceLoss(distance_function=nn.CosineSimilarity())",
        "m(x(2, 3), y(2, 3), y(1, 3))",
    ),
    ("nn.CTCLoss()", "m(x(4, 1, 3).log_softmax(2), ids([[1, 2]]), ids([4]), ids([2]))"),
    ("nn.utils.weight_norm(nn.Conv2d(4, 2, 2))", IMAGE),
    ("nn.utils.weight_norm(nn.Linear(4, 2), dim=None)", ROWS),
    ("nn.utils.remove_weight_norm(nn.utils.weight_norm(nn.Linear(4, 2)))", ROWS),
    ("nn.utils.spectral_norm(nn.ConvTranspose2d(4, 2, 2))", f"{IMAGE} + {IMAGE}"),
    ("nn.utils.parametrizations.weight_norm(nn.GRU(4, 2), 'weight_hh_l0', 1)", ROWS),
    ("nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))", f"{ROWS} + {ROWS}"),
    ("nn.utils.parametrize.register_parametrization(nn.Linear(4, 2), 'bias', nn.Softplus())", ROWS),
]


def flat(value):
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in flat(item)]
    return [value] if is_tensor(value) else []


def outcome(xp, case, state=None, wrap=lambda function: function, calls=1):
    """`x`, `y` and `ids` make inputs. They are made on a first run, and handed to the later ones."""
    inputs = []

    def kept(make):
        return lambda *args: inputs.append(make(*args)) or inputs[-1]

    def y(*shape):
        return normal(xp, *shape, seed=1)

    module = eval(case[0], {"nn": xp.nn, "y": y})
    if state is not None:
        module.load_state_dict({key: xp.tensor(value.numpy()) for key, value in state.items()})
    start = copy.deepcopy(module.state_dict())
    call = eval(f"lambda m, x, y, ids: {case[1]}", {"nn": xp.nn})
    call(module, kept(lambda *shape: normal(xp, *shape, grad=True)), kept(y), kept(xp.tensor))
    module.load_state_dict(start)

    @wrap
    def replay(module, inputs):
        waiting = iter(inputs)
        return call(module, *[lambda *args: next(waiting)] * 3)

    for _ in range(calls):
        outputs = flat(replay(module, inputs))
        if trained := [(out * y(*out.shape)).sum() for out in outputs if out.requires_grad]:
            sum(trained).backward()
    grads = [tensor.grad for tensor in (*inputs, *module.parameters())]
    return start, {"outputs": outputs, "grads": grads, "state": list(module.state_dict().items())}


def check(case, **options):
    torch.manual_seed(0)
    state, expected = outcome(torch, case, calls=options.get("calls", 1))
    assert_same(outcome(tcompile, case, state, **options)[1], expected, 2e-4)


def name(case):
    return case[0]


@pytest.mark.parametrize("case", CASES, ids=name)
def test_eager(case):
    check(case)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("case", CASES, ids=name)
def test_one_graph(case):
    check(case, wrap=tcompile.compile(fullgraph=True, backend="numpy"), calls=3)


@pytest.mark.parametrize("backend", ["c", pytest.param("triton", marks=pytest.mark.long)])
@pytest.mark.parametrize("case", sampled(CASES, 19, name))
def test_generated_kernels(case, backend):
    with counted() as rise:
        check(case, wrap=tcompile.compile(fullgraph=True, backend=backend))
    assert rise["fallbacks"] == 0


@pytest.mark.parametrize("case", CASES, ids=name)
def test_copies_and_conversions_keep_the_state(case):
    module = eval(case[0], {"nn": tcompile.nn, "y": lambda *shape: normal(tcompile, *shape)})
    for copied in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert repr(copied) == repr(module)
        assert_same(copied.double().float().state_dict(), module.state_dict())


@pytest.mark.parametrize("case", CASES, ids=name)
@torch.backends.mkldnn.flags(enabled=False)  # its LSTM needs a CPU with bfloat16
def test_autocast_gives_pytorchs_dtypes(case):

    def dtypes(xp):
        def wrap(function):
            return xp.autocast("cpu", dtype=xp.bfloat16)(function)

        return [dtype_name(x) for x in outcome(xp, case, wrap=wrap)[1]["outputs"]]

    assert dtypes(tcompile) == dtypes(torch)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_packed_sequences(batch_first, compiled):
    theirs = torch.nn.LSTM(2, 3, 2, bidirectional=True)

    def run(xp, layer):
        rnn, pieces = xp.nn.utils.rnn, [normal(xp, n, 2, grad=True) for n in (2, 4, 1, 3)]

        def forward(padded):
            packed = rnn.pack_padded_sequence(padded, [2, 4, 1, 3], batch_first, False)
            output, state = layer(packed, (normal(xp, 4, 4, 3),) * 2)
            return packed, rnn.pad_packed_sequence(output, batch_first, -1.0, 5), state

        forward = xp.compile(forward, backend="eager") if compiled and xp is tcompile else forward
        result = forward(rnn.pad_sequence(pieces, batch_first, 9.0))
        (result[1][0].sum() + result[2][1].square().sum()).backward()
        again = rnn.unpack_sequence(rnn.pack_sequence(pieces, False))
        return (
            result,
            again,
            [x.grad for x in pieces],
            rnn.pad_sequence(pieces, padding_side="left"),
        )

    ours = tcompile.nn.LSTM(2, 3, 2, bidirectional=True)
    ours.load_state_dict({k: tcompile.tensor(v.numpy()) for k, v in theirs.state_dict().items()})
    assert_same(run(tcompile, ours), run(torch, theirs))
