"""Memory-bound programs of other kinds than those in `workloads.py`, to keep the tuning general."""

from .workloads import WORKLOADS, register

RANDOM = {"dropout_residual"}  # each library draws its own values


def varied(tiny, cpu):
    return register(WORKLOADS, "varied", tiny=tiny, cpu=cpu, gpu=(8 * cpu[0], *cpu[1:]))


@varied(tiny=(3, 5, 7), cpu=(32, 64, 56 * 56))
def batchnorm_relu(xp, new, batch, channels, pixels):
    def fn(x, gain, bias):
        return xp.nn.functional.batch_norm(x, None, None, gain, bias, training=True).relu()

    return fn, (new.trained(batch, channels, pixels), new.gain(channels), new.bias(channels))


@varied(tiny=(2, 6, 11), cpu=(16, 128, 3136))
def groupnorm_silu(xp, new, batch, channels, pixels):
    def fn(x, gain, bias):
        groups = x.view(batch, channels // 2, -1)
        unit = (groups - groups.mean(-1, keepdim=True)) * xp.rsqrt(
            groups.var(-1, correction=0, keepdim=True) + 1e-5
        )
        return xp.nn.functional.silu(unit.view(x.shape) * gain[:, None] + bias[:, None])

    return fn, (new.trained(batch, channels, pixels), new.gain(channels), new.bias(channels))


@varied(tiny=(3, 5, 7), cpu=(8, 21, 192 * 192))
def softmax_over_channels(xp, new, batch, channels, pixels):
    return (lambda x: x.log_softmax(1)), (new.trained(batch, channels, pixels),)


@varied(tiny=(37, 5), cpu=(6001, 1003))
def standardise_columns(xp, new, rows, width):
    return (lambda x: (x - x.mean(0)) / (x.std(0) + 1e-5)), (new.trained(rows, width),)


@varied(tiny=(5, 13), cpu=(2039, 2053))
def odd_geglu(xp, new, rows, width):
    def fn(x):
        value, gate = x.chunk(2, dim=-1)
        return value * xp.nn.functional.gelu(gate)

    return fn, (new.trained(rows, 2 * width),)


@varied(tiny=(5, 13), cpu=(4096, 1536))
def focal_loss(xp, new, rows, width):
    def fn(logits, targets):
        p, log_p = logits.sigmoid(), -xp.nn.functional.softplus(-logits)
        return -(targets * (1 - p) ** 2 * log_p + (1 - targets) * p**2 * (log_p - logits)).mean()

    return fn, (new.trained(rows, width), (new.data(rows, width) > 1).float())


@varied(tiny=(5, 13), cpu=(2048, 3072))
def add_transposed(xp, new, rows, width):
    return (lambda x, y: (x + y.t()).relu()), (new.trained(rows, width), new.trained(width, rows))


@varied(tiny=(11, 3), cpu=(2_000_000, 3))
def unit_vectors(xp, new, rows, width):
    return (lambda x: x * xp.rsqrt((x * x).sum(-1, keepdim=True) + 1e-3)), (
        new.trained(rows, width),
    )


@varied(tiny=(5, 41), cpu=(4096, 2048))
def bf16_rmsnorm(xp, new, rows, width):
    def fn(x, gain):
        wide = x.float()
        return gain * (wide * xp.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    return fn, tuple(
        t.detach().bfloat16().requires_grad_() for t in (new.data(rows, width), new.gain(width))
    )


@varied(tiny=(9, 7, 5), cpu=(8192, 4000, 768))
def embedding_lookup(xp, new, tokens, vocabulary, width):
    def fn(ids, table):
        return xp.nn.functional.embedding(ids, table) * width**0.5

    return fn, (new.labels(tokens, classes=vocabulary), new.trained(vocabulary, width))


@varied(tiny=(2, 6, 3), cpu=(16, 96, 56))
def channel_layernorm(xp, new, batch, channels, side):
    def fn(x, gain, bias):
        centred = x - x.mean(1, keepdim=True)
        unit = centred / xp.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6)
        return gain[:, None, None] * unit + bias[:, None, None]

    return fn, (new.trained(batch, channels, side, side), new.gain(channels), new.bias(channels))


@varied(tiny=(2, 5, 3), cpu=(64, 480, 14))
def squeeze_and_gate(xp, new, batch, channels, side):
    def fn(x, gain):
        h = xp.nn.functional.hardswish(x)
        return h * (h.mean((2, 3), keepdim=True) * gain[:, None, None]).sigmoid()

    return fn, (new.trained(batch, channels, side, side), new.gain(channels))


@varied(tiny=(2, 3, 6), cpu=(32, 64, 56))
def relu_max_pool(xp, new, batch, channels, side):
    def fn(x):
        return xp.nn.functional.max_pool2d(x.relu(), 2)

    return fn, (new.trained(batch, channels, side, side),)


@varied(tiny=(2, 3, 7), cpu=(16, 64, 57))
def average_pool(xp, new, batch, channels, side):
    def fn(x):
        return xp.nn.functional.avg_pool2d(x, 3, stride=1, padding=1) - x

    return fn, (new.trained(batch, channels, side, side),)


@varied(tiny=(3, 7, 5), cpu=(64, 197, 384))
def masked_mean_pool(xp, new, batch, seq, width):
    def fn(x, mask):
        weights = mask.unsqueeze(-1).float()
        pooled = (x * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
        return xp.nn.functional.normalize(pooled, dim=-1)

    return fn, (new.trained(batch, seq, width), new.padding_mask(batch, seq).long())


@varied(tiny=(5, 13), cpu=(4096, 1024))
def dropout_residual(xp, new, rows, width):
    def fn(x, skip, gain, bias):
        h = skip + xp.nn.functional.dropout(x, 0.1)
        return xp.nn.functional.layer_norm(h, (width,), gain, bias)

    tensors = new.trained(rows, width), new.trained(rows, width)
    return fn, (*tensors, new.gain(width), new.bias(width))


@varied(tiny=(5, 13), cpu=(2048, 3072))
def fp16_swiglu(xp, new, rows, width):
    def fn(gate, up):
        return xp.nn.functional.silu(gate) * up

    return fn, tuple(new.data(rows, width).half().requires_grad_() for _ in range(2))


@varied(tiny=(2, 3, 9), cpu=(8, 12, 257))
def bf16_masked_softmax(xp, new, batch, heads, seq):
    def fn(scores, mask):
        return (scores * 0.125).masked_fill(~mask[:, None, None, :], -1e4).softmax(-1)

    scores = new.data(batch, heads, seq, seq).bfloat16().requires_grad_()
    return fn, (scores, new.padding_mask(batch, seq))


@varied(tiny=(5, 13), cpu=(1024, 5003))
def distillation_loss(xp, new, rows, classes):
    def fn(student, teacher):
        log_q, p = (student / 2).log_softmax(-1), (teacher / 2).softmax(-1)
        return 4 * xp.nn.functional.kl_div(log_q, p, reduction="batchmean")

    return fn, (new.trained(rows, classes), new.data(rows, classes))


@varied(tiny=(13, 10), cpu=(400_000, 10))
def few_classes(xp, new, rows, classes):
    def fn(logits, labels):
        return xp.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)

    return fn, (new.trained(rows, classes), new.labels(rows, classes=classes))


@varied(tiny=(13,), cpu=(1_000_003,))
def box_loss(xp, new, boxes):
    def fn(a, b):
        inside = (xp.min(a[:, 2:], b[:, 2:]) - xp.max(a[:, :2], b[:, :2])).clamp(min=0)
        overlap = inside[:, 0] * inside[:, 1] / (1 + a.abs().sum(1))
        return xp.nn.functional.smooth_l1_loss(a, b) - overlap.mean()

    return fn, (new.trained(boxes, 4), new.data(boxes, 4))


@varied(tiny=(13,), cpu=(5_000_011,))
def power_losses(xp, new, count):
    def fn(logits, targets):
        loss = xp.nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return (loss * ((logits.sigmoid() - targets).abs() + 1e-3) ** 1.5).sum()

    return fn, (new.trained(count), (new.data(count) > 1).float())


@varied(tiny=(19, 7, 5), cpu=(100_000, 20_000, 64))
def message_passing(xp, new, edges, nodes, width):
    def fn(x, senders, receivers):
        return xp.zeros_like(x).index_add(0, receivers, (x[senders] - x[receivers]).relu())

    return fn, (new.trained(nodes, width), *[new.labels(edges, classes=nodes) for _ in range(2)])


@varied(tiny=(2, 3, 5), cpu=(8, 64, 56))
def upsample_and_mish(xp, new, batch, channels, side):
    def fn(x, skip):
        return xp.nn.functional.mish(xp.nn.functional.interpolate(x, scale_factor=2) + skip)

    low = new.trained(batch, channels, side, side)
    return fn, (low, new.trained(batch, channels, 2 * side, 2 * side))
