"""Random convolutions, of every rank, grouping and layout."""

import random


def random_case(seed):
    """The operator's name, the shapes and layouts of its operands, and its keywords."""
    rng = random.Random(seed)
    rank, is_transposed = rng.choice([1, 2, 2, 2, 3]), rng.random() < 0.3
    groups, inputs, outputs = rng.choice(
        [
            (1, rng.randint(1, 40), rng.randint(1, 70)),
            (1, 16, 32),
            (rng.randint(2, 70), 1, 1),
            (rng.randint(2, 4), rng.randint(1, 9), rng.randint(1, 9)),
        ]
    )

    def each(*choices):
        return [rng.choice(choices) for _ in range(rank)]

    sizes, dilation = each(1, 2, 3, 3, 5 if rank < 3 else 1), each(1, 1, 1, 2, 6 if rank < 3 else 1)
    options = {"stride": each(1, 1, 2, 3, 4), "padding": each(0, 1, 1, 3), "dilation": dilation}
    lengths = [(k - 1) * d + rng.randint(1, 60 // rank**2) for k, d in zip(sizes, dilation)]
    weight = groups * outputs, inputs
    if is_transposed:
        weight = groups * inputs, outputs
        lengths = [n + 2 * padding for n, padding in zip(lengths, options["padding"])]
        options["output_padding"] = [rng.randrange(stride) for stride in options["stride"]]
    shapes = (rng.randint(1, 4), groups * inputs, *lengths), (*weight, *sizes)
    layouts = [rng.choice(["plain", "channels last", "stepped"]) for _ in range(3)]
    return (
        f"conv{'_transpose' * is_transposed}{rank}d",
        shapes,
        layouts,
        options | {"groups": groups},
    )
