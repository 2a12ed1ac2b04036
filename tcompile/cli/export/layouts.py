"""Kernels take one layout. Eager's results may follow an input's, so the file's are made to as well."""

from __future__ import annotations

from ...ir.layout import Shape, channels_last_order
from ..loading import Subject
from ..sizes import Probe, Prober, result_tensors
from ..specs import Inputs, TensorSpec


def _common_orders(rank: int) -> list[Shape]:
    """Contiguous, channels-last, and with any two neighbouring dimensions swapped."""
    plain = tuple(range(rank))
    swapped = [(*plain[:dim], dim + 1, dim, *plain[dim + 2 :]) for dim in range(rank - 1)]
    return [plain, channels_last_order(rank), *swapped]


def followed_orders(
    subject: Subject, inputs: Inputs, example: Probe
) -> dict[int, tuple[int, list[Shape]]]:
    """By the place of a result: the first input whose order in memory it follows, and in which
    orders. The first of those is the one that the kernels take."""
    results, found = result_tensors(example.run.result)[1], dict[int, tuple[int, list[Shape]]]()
    sizes = {name: max(n, 2) for name, n in inputs.sizes.items()}  # so that orders differ
    for place, spec in enumerate(inputs.specs):
        rank = len(spec.shape) if isinstance(spec, TensorSpec) else 0
        waiting = [n for n, y in enumerate(results) if y.ndim == rank > 1 and n not in found]
        usual = spec.memory_order() if waiting else ()
        followed: dict[int, list[Shape]] = {n: [] for n in waiting}
        if waiting:
            for order in dict.fromkeys([usual, *_common_orders(rank)]):
                specs = [
                    *inputs.specs[:place],
                    spec._replace(order=order),
                    *inputs.specs[place + 1 :],
                ]
                probe = Prober(subject, Inputs(specs, sizes)).at(sizes)
                made = result_tensors(probe.run.result)[1] if probe else []
                if len(made) == len(results):
                    for n in waiting:
                        meta = made[n]._meta
                        has_moved = order == usual or not meta.lies_in_order(usual)
                        if len(meta.shape) == rank and has_moved and meta.lies_in_order(order):
                            followed[n].append(order)
        found |= {n: (place, own) for n, own in followed.items() if own[1:] and own[0] == usual}
    return found
