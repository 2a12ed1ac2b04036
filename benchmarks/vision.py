"""Blocks of image models, in training. The convolutional ones come in both memory formats."""

from .workloads import WORKLOADS, register


def _filters(new, outputs, inputs, size):
    return new.trained(outputs, inputs, size, size, std=(inputs * size * size) ** -0.5)


def _normed(xp, x, gain, bias):
    return xp.nn.functional.batch_norm(x, None, None, gain, bias, training=True)


def _in_both_formats(**sizes):
    """Registers a block, and `NAME_nhwc` with its images and filters channels-last."""

    def add(build):
        def channels_last(xp, new, *dims):
            fn, args = build(xp, new, *dims)
            moved = (
                x.detach().contiguous(memory_format=xp.channels_last) if x.ndim == 4 else x
                for x in args
            )
            return fn, tuple(x.requires_grad_() for x in moved)

        channels_last.__name__ = f"{build.__name__}_nhwc"
        for each in (build, channels_last):
            register(WORKLOADS, "vision", **sizes)(each)
        return build

    return add


@_in_both_formats(tiny=(2, 5, 7), cpu=(8, 128, 28), gpu=(256, 128, 28))
def resnet_block(xp, new, batch, width, side):
    """ResNet-18's basic block."""
    F = xp.nn.functional

    def fn(x, w1, gain1, bias1, w2, gain2, bias2):
        h = _normed(xp, F.conv2d(x, w1, padding=1), gain1, bias1).relu()
        return (x + _normed(xp, F.conv2d(h, w2, padding=1), gain2, bias2)).relu()

    def layer():
        return _filters(new, width, width, 3), new.gain(width), new.bias(width)

    return fn, (new.trained(batch, width, side, side), *layer(), *layer())


@_in_both_formats(tiny=(2, 3, 7), cpu=(16, 32, 28), gpu=(256, 32, 28))
def mobilenet_block(xp, new, batch, width, side):
    """MobileNetV2's inverted residual: widen six times, filter each channel, and narrow again."""
    F, wide = xp.nn.functional, 6 * width

    def fn(x, *params):
        widen, each, narrow = params[:3], params[3:6], params[6:]
        h = F.relu6(_normed(xp, F.conv2d(x, widen[0]), *widen[1:]))
        h = F.relu6(_normed(xp, F.conv2d(h, each[0], padding=1, groups=wide), *each[1:]))
        return x + _normed(xp, F.conv2d(h, narrow[0]), *narrow[1:])

    def layer(outputs, inputs, size):
        return _filters(new, outputs, inputs, size), new.gain(outputs), new.bias(outputs)

    params = *layer(wide, width, 1), *layer(wide, 1, 3), *layer(width, wide, 1)
    return fn, (new.trained(batch, width, side, side), *params)


@register(WORKLOADS, "vision", tiny=(2, 7, 6), cpu=(8, 196, 256), gpu=(256, 196, 768))
def mixer_block(xp, new, batch, tokens, width):
    """MLP-Mixer's: one MLP across the patches, and one across the channels."""
    F = xp.nn.functional

    def mlp(x, w1, b1, w2, b2):
        return F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2)

    def fn(x, *params):
        x = x + mlp(F.layer_norm(x, (width,), *params[:2]).mT, *params[2:6]).mT
        return x + mlp(F.layer_norm(x, (width,), *params[6:8]), *params[8:])

    def half(size, hidden):
        up = new.weight(hidden, size), new.bias(hidden)
        return new.gain(width), new.bias(width), *up, new.weight(size, hidden), new.bias(size)

    params = *half(tokens, width // 2), *half(width, 4 * width)
    return fn, (new.trained(batch, tokens, width), *params)
