"""Memory-bound programs of other kinds than those in `workloads.py`, to keep the tuning general."""

from .workloads import WORKLOADS, register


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
