"""`nn.functional`."""

from table import N, between, error, given, ints, mask, positive, real, row

# Activations, at their corners too

CORNERS = given([-25.0, -6.0, -3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 3.0, 6.0, 25.0])
IN_PLACE = "relu relu6 silu mish elu celu selu leaky_relu hardtanh hardswish rrelu".split()  # noqa: SIM905
for name in [
    *IN_PLACE,
    "gelu",
    "softplus",
    "logsigmoid",
    "softsign",
    "tanhshrink",
    "hardshrink",
    "softshrink",
]:
    row(f"F.{name}(a * 2)", real(N, 3))
    row(f"F.{name}(a)", CORNERS, order=1)
for name in IN_PLACE:
    row(f"b = a * 2; F.{name}(b, inplace=True); b", real(N, 3), order=1)
row("F.hardsigmoid(a * 3)", real(N), order=1, tolerance=1e-2)
row("F.gelu(a, approximate='tanh'), F.softplus(a, 2.0, 1.0), F.threshold(a, 0.25, 7.0)", real(N))
row("F.elu(a, 0.5), F.celu(a, 2.0), F.leaky_relu_(a + 1, 0.2), F.hardtanh(a, -0.5, 0.25)", real(N))
row("F.glu(a), F.glu(a, 1)", real(N, 2, 4))
row("F.prelu(a, b), F.prelu(a, b[:1])", real(N, 3, 2), real(3))
row("F.softmax(a, 1), F.softmin(a, 0), F.log_softmax(a, -1, dtype=torch.float64)", real(N, 3))
error("F.glu(a)", real(3))
error("F.prelu(a, b)", real(2, 3), real(2))

# Convolution

IMAGE = real(N, 4, 7, 6)
row("F.conv2d(a, b, c, padding=1)", IMAGE, real(3, 4, 3, 3), real(3))
row("F.conv2d(a, b, stride=2, padding=(1, 2), groups=2)", IMAGE, real(6, 2, 3, 2))
row("F.conv2d(a, b, stride=(3, 2), dilation=2, padding=2)", IMAGE, real(2, 4, 2, 3))
row("F.conv2d(a, b, padding='same', dilation=(1, 2), groups=4)", IMAGE, real(4, 1, 2, 3))
row("F.conv2d(a, b, stride=2, padding=3)", IMAGE, real(3, 4, 1, 1))
row("F.conv2d(a, b, padding='valid')", real(2, N, N), real(3, 2, 2, 2))
row("F.conv2d(a.permute(0, 3, 1, 2), b, stride=2, padding=1)", real(2, N, 4, 3), real(2, 3, 3, 3))
row("F.conv2d(a, b)", real(0, 2, 4, 4), real(3, 2, 2, 2), order=1)
row("F.conv1d(a, b, c, stride=2, padding=2)", real(2, 3, N), real(4, 3, 3), real(4))
row("F.conv3d(a, b, stride=(1, 2, 1), padding=1)", real(2, 2, 3, N, 3), real(2, 2, 2, 3, 2))
row("F.conv_transpose2d(a, b, c, 2, 1)", real(2, 3, N, 3), real(3, 2, 4, 4), real(2))
row("F.conv_transpose2d(a, b, None, (2, 3), 1, (1, 2), 2, (2, 1))", IMAGE, real(4, 3, 3, 2))
row("F.conv_transpose1d(a, b, output_padding=1, dilation=2)", real(3, N), real(3, 2, 3))
row("F.conv_transpose3d(a, b, stride=2)", real(1, 2, 2, N, 2), real(2, 1, 2, 2, 3))
error("F.conv2d(a, b)", real(1, 3, 4, 4), real(2, 2, 3, 3))
error("F.conv2d(a, b)", real(1, 2, 2, 4), real(2, 2, 3, 3))
error("F.conv2d(a, b.double())", real(1, 2, 4, 4), real(2, 2, 3, 3))
error("F.conv2d(a, b, stride=2, padding='same')", real(1, 2, 4, 4), real(2, 2, 3, 3))
error("F.conv1d(a, b, c)", real(1, 2, 4), real(2, 2, 3), real(3))
error("F.conv_transpose1d(a, b, output_padding=1)", real(1, 2, 4), real(2, 2, 3))

# Pooling, padding and resizing

row("F.max_pool2d(a, 2)", IMAGE)
row("F.max_pool2d(a.relu(), 3, 2, 1, return_indices=True)", IMAGE)  # with ties
row("F.max_pool2d(a.round(), 2, 2, 1, 2, ceil_mode=True, return_indices=True)", real(2, N, 7))
row("F.max_pool1d(a, 3, 1, 1, return_indices=True)", given([[-float("inf")] * 3 + [1, 1, 0.0]]))
row("F.max_pool1d(a, 2)", given([[1.0, float("nan"), 3, 2]]), order=1)
row("F.max_pool3d(a, 2, 1)", real(2, 3, N, 3), half=False)
row("F.max_unpool2d(*F.max_pool2d(a, 2, return_indices=True), 2, output_size=(7, 6))", IMAGE)
row("F.avg_pool2d(a, 2), F.avg_pool2d(a, 2, 3, divisor_override=3)", IMAGE)
row("F.avg_pool2d(a, 3, 2, 1, ceil_mode=True)", IMAGE)
row("F.avg_pool2d(a, (9, 10), 1, (4, 3), True, False)", real(2, N, 12))
row("F.avg_pool1d(a, 3, 2, 1, True, False)", real(2, N))
row("F.avg_pool3d(a, 2, 1)", real(2, 3, N, 3), half=False)
row("F.lp_pool2d(a, 3, 2)", positive(2, N, 4))
row("F.adaptive_avg_pool2d(a, 1), F.adaptive_avg_pool2d(a, (None, 3))", IMAGE)
row("F.adaptive_avg_pool2d(a, (3, 8))", real(2, N, 5))
row("F.adaptive_max_pool2d(a.round(), (3, 4), return_indices=True)", real(2, N, 7))
row("F.adaptive_max_pool1d(a, 1), F.adaptive_avg_pool1d(a, 2)", real(2, 3, N))
error("F.max_pool2d(a, 2, padding=2)", IMAGE)
error("F.avg_pool2d(a, 9)", IMAGE)
error("F.max_pool2d(a, 2)", real(4, 4))

for mode in ("constant", "reflect", "replicate", "circular"):
    row(f"F.pad(a, (2, 1, 0, 3), '{mode}'), F.pad(a, (-1, 2), '{mode}')", real(2, N, 4))
row(
    "F.pad(a, (1, 0, 0, 0, 1, 1), value=-inf), F.pad(b, (1, 2), value=7)", real(2, N, 2), ints(5, 3)
)
row("b = F.pad(a, (-1, 0)); b.mul_(2); b", real(N))
error("F.pad(a, (4, 0), 'reflect')", real(2, 4))
error("F.pad(a, (1, 1, 1))", real(2, 4))
error("F.pad(a, (1, 1), 'reflect')", real(4))

row("F.unfold(a, (2, 3), (2, 1), 1, 2)", IMAGE)
row("F.fold(a, (4, 5), 2, 1, (1, 0), (2, 1))", real(N, 8, 12))
for arguments in (
    "scale_factor=2",
    "size=(4, 9)",
    "scale_factor=(1.7, 0.6), mode='nearest-exact'",
    "size=(3, 4), mode='area'",
    "scale_factor=2, mode='bilinear'",
    "scale_factor=1.7, mode='bilinear', recompute_scale_factor=True",
    "size=(1, 11), mode='bilinear', align_corners=True",
    "scale_factor=(0.7, 1.5), mode='bicubic'",
    "size=(9, 3), mode='bicubic', align_corners=True",
):
    row(f"F.interpolate(a, {arguments})", real(2, 2, N, 7))
for mode in ("bilinear", "bicubic"):
    row(f"F.interpolate(a, (3, 9), mode='{mode}', antialias=True)", real(1, 2, N, 7), half=False)
row("F.interpolate(a, 8, mode='linear')", real(2, 2, N))
row("F.interpolate(a, scale_factor=1.5, mode='trilinear')", real(1, 2, 2, N, 3))
error("F.interpolate(a)", IMAGE)
error("F.interpolate(a, 3, mode='linear')", IMAGE)
error("F.interpolate(a, 3, align_corners=True)", IMAGE)
row("F.pixel_shuffle(a, 2), F.pixel_unshuffle(a[:, :, 1:], 3), F.channel_shuffle(a, 2)", IMAGE)
for arguments in (
    "'bilinear', 'zeros', False",
    "'bilinear', 'border', True",
    "'bilinear', 'reflection', False",
    "'nearest', 'reflection', True",
    "'bicubic', 'border', False",
):
    row(
        f"F.grid_sample(a, b, {arguments})", real(2, 2, N, 4), real(2, 3, 2, 2), order=1, half=False
    )
row("F.affine_grid(a, (2, 1, 3, 4), False), F.affine_grid(a, (2, 1, 2, 3), True)", real(2, 2, 3))

# Norms

AFFINE = real(4), real(4)
row("F.layer_norm(a, (4,), b, c), F.rms_norm(a, (4,), b, 1e-5)", real(N, 4), *AFFINE)
row("F.group_norm(a, 2, b, c), F.group_norm(a, 4)", IMAGE, *AFFINE)
for training in (True, False):
    for name in ("batch_norm", "instance_norm"):
        statistics = real(4).fixed, positive(4).fixed
        row(f"F.{name}(a, b, c, d, e, {training}, 0.3)", real(N, 4, 3), *statistics, *AFFINE)
row("F.local_response_norm(a, 2, 0.5), F.local_response_norm(a, 3)", IMAGE, half=False)
row("F.normalize(a), F.normalize(a, 1, 0)", real(N, 3))
row("F.cosine_similarity(a, b), F.pairwise_distance(a, b)", real(N, 3), real(1, 3))
error("F.group_norm(a, 3)", IMAGE)
error("F.batch_norm(a, None, None, training=True)", real(1, 3))
error("F.batch_norm(a, None, None, b, training=True)", real(2, 3), real(2))

# Linear maps, embeddings and attention

row("F.linear(a, b, c)", real(2, N, 3), real(4, 3), real(4))
row("F.bilinear(a, b, c, d)", real(N, 2), real(N, 3), real(4, 2, 3), real(4))
row(
    "F.embedding(a, b, 1), F.embedding(a, b, scale_grad_by_freq=True)",
    ints(4, N, 2),
    real(4, 3),
    order=1,
)
row("F.embedding(a, b, max_norm=1.0)", ints(3, N), real(4, 3), order=1)
row("F.one_hot(a, 4)", ints(4, N))
for mode in ("sum", "mean", "max"):
    bags = ints(6, N), real(6, 3), given([0, 2, 2, 3])
    row(f"F.embedding_bag(a, b, c, mode='{mode}', padding_idx=3)", *bags, order=1)
    row(f"F.embedding_bag(a, b, mode='{mode}')", ints(6, N, 2), real(6, 3), order=1)
row(
    "F.embedding_bag(a, b.round() + (b - b.detach()), mode='max')",
    ints(6, N, 4),
    real(6, 3),
    order=1,
    half=False,
)
row("F.embedding_bag(a, b, max_norm=1.0)", ints(6, N, 2), real(6, 3), order=1)
row(
    "F.embedding_bag(a, b, c, mode='sum', per_sample_weights=d, include_last_offset=True)",
    *(ints(6, 4), real(6, 3), given([0, 1, 4]), real(4)),
    order=1,
)
error("F.embedding(a + 4, b)", ints(4, 2), real(4, 3))
HEADS = real(2, 4, N, 3), real(2, 4, N, 3), real(2, 4, N, 2)
row("F.scaled_dot_product_attention(a, b, c, is_causal=True)", *HEADS)
row("F.scaled_dot_product_attention(a, b, c, d & d[:, :1], scale=0.3)", *HEADS, mask(N, N))
row("F.scaled_dot_product_attention(a, b[:, :2], c[:, :2], d, enable_gqa=True)", *HEADS, real(N, N))

# Losses

PAIR, LABELLED = (real(N, 3), real(N, 3)), (real(N, 3), ints(3, N))
UNIT = between(0.1, 0.9, N, 3)
for call, inputs in {
    "mse_loss(a, b": PAIR,
    "l1_loss(a, b": PAIR,
    "smooth_l1_loss(a, b, beta=0.5": PAIR,
    "huber_loss(a, b, delta=0.7": PAIR,
    "poisson_nll_loss(a, b, full=True": (real(N), positive(N)),
    "gaussian_nll_loss(a, b, c, True, 0.5": (*PAIR, positive(N)),
    "binary_cross_entropy(a, b, c": (UNIT, UNIT.fixed, positive(3).fixed),
    "binary_cross_entropy_with_logits(a * 9, b, pos_weight=c": (
        real(N, 3),
        UNIT,
        positive(3).fixed,
    ),
    "kl_div(a, b": (real(N, 3), UNIT),
    "nll_loss(a, b, c, ignore_index=1": (*LABELLED, positive(3).fixed),
    "cross_entropy(a, b, c, label_smoothing=0.2": (*LABELLED, positive(3).fixed),
    "cross_entropy(a, b.softmax(1)": PAIR,
    "cosine_embedding_loss(a, b, c * 2 - 1, -0.2": (*PAIR, ints(2, N)),
    "hinge_embedding_loss(a, b * 2 - 1": (real(N), ints(2, N)),
    "margin_ranking_loss(a, b, c.sign(), 0.3": (*PAIR, real(N, 3).fixed),
    "soft_margin_loss(a, b.sign()": (real(N), real(N).fixed),
    "multilabel_soft_margin_loss(a, b": (real(N, 3), UNIT),
    "triplet_margin_loss(a, b, c, swap=True": (*PAIR, real(N, 3)),
}.items():
    row(f"[F.{call}, reduction=r) for r in ('none', 'mean', 'sum')]", *inputs)
row("F.kl_div(a, b, reduction='batchmean', log_target=True), F.l1_loss(a, b, False)", *PAIR)
row("F.mse_loss(a, b, weight=c), F.mse_loss(a, b, reduce=False)", *PAIR, UNIT.fixed)
row("F.binary_cross_entropy(a, b)", given([0.0, 1, 0, 1]), given([0.0, 0, 1, 1]).fixed, order=1)
row("F.cross_entropy(a, b)", real(2, 3, N), ints(3, 2, N))
row("F.multi_margin_loss(a, b, 2, 0.5, c)", *LABELLED, positive(3).fixed, order=1, half=False)
row("F.multilabel_margin_loss(a, b)", real(N, 4), ints(4, N, 4, low=-1), order=1, half=False)
row(
    "F.ctc_loss(a.log_softmax(2), b, c, d), F.ctc_loss(a, b, c - 2, d, 0, 'none', True)",
    *(real(5, 3, 4), given([[1, 1, 2], [3, 2, 0], [1, 0, 0]]), given([5, 4, 3]), given([3, 2, 0])),
    order=1,
    half=False,
)
row(
    "F.ctc_loss(a.log_softmax(2), b, (4, 3), (1, 2))",
    real(4, 2, 3),
    given([1, 2, 1]),
    order=1,
    half=False,
    breaks=True,
)
error("F.binary_cross_entropy(a + 1, a)", UNIT)
error("F.binary_cross_entropy_with_logits(a, a[0])", UNIT)
error("F.mse_loss(a, b, reduction='most')", *PAIR)
error("F.cross_entropy(a, b + 3)", *LABELLED)
error("F.cross_entropy(a, b[1:])", *LABELLED)
error("F.gaussian_nll_loss(a, a, a[:, :2].abs())", real(2, 3))
row("F.gaussian_nll_loss(a, b, c)", real(N), real(N), positive())
row("F.pdist(a), F.pdist(a, 1)", real(4, N), order=1, half=False)
row("F.upsample(a, 5), F.upsample_nearest(a, 3), F.upsample_bilinear(a, scale_factor=2)", IMAGE)
error("F.max_pool1d(a, 1)", real(0, 4))
error("F.multilabel_margin_loss(a, torch.tensor([0, -5]))", real(2))

# Of several NaNs in a window, the last is the maximum.
NANS = given([[[float("nan"), 1, 2, 2, float("nan")], [3, float("nan"), 0, 2, float("nan")]] * 2])
row("F.max_pool2d(a, 3, 2, 1, return_indices=True)", NANS)
row("F.adaptive_max_pool2d(a, (3, 3), True)", NANS)
row("F.cosine_similarity(a, b)", ints(9, N, 3, dtype="int8"), real(N, 3))
row("b = a.clone(); F.threshold(b.expand(2, -1), 0.1, 3, True).sum(0) + b", real(N).fixed)
row("b = a.clone(); b.expand(2, -1).fill_(2); b", real(N).fixed)
error("F.group_norm(a, 2)", real(1, 2, 1))
error("F.batch_norm(a, None, None, training=True, eps=0.0)", real(3, 2))
error(
    "F.grid_sample(a, b, 'bicubic', align_corners=True)", real(1, 1, 2, 2, 2), real(1, 1, 1, 1, 3)
)
error("F.grid_sample(a, b.double(), align_corners=True)", real(1, 1, 2, 2), real(1, 1, 1, 2))
error("F.affine_grid(a, (3, 1, 2, 2), True)", real(2, 2, 3))
error("F.affine_grid(a, (2, 1, 0, 2), True)", real(2, 2, 3))
error("F.multilabel_margin_loss(a, a.long())", real(3, 0))
error("F.ctc_loss(a, b, torch.ones(1), torch.tensor([1]))", real(4, 1, 3), given([[1]]))
error("F.ctc_loss(a, b, [4, 4], [2, 2])", real(4, 2, 3), given([1, 2, 1]))
error("F.embedding_bag(a, b, mode='max', scale_grad_by_freq=True)", ints(3, 2, 2), real(3, 2))
error("F.elu_(a * 1, -2).sum().backward()", real(3))
error("F.leaky_relu_(a * 1, -2).sum().backward()", real(3))
error("a.unique().sum().backward()", real(3))
error("a.unique_consecutive(dim=0).sum().backward()", real(3, 2))
error("a.to('cpu', torch.float32, True, True, True)", real(3))
