"""The paths under `torch.nn.modules` by which scripts import layers and their base classes."""

from typing import TYPE_CHECKING, Any

from ...ops.deferred import importable
from ...ops.missing import missing_names
from .. import (
    _activations,
    _containers,
    _convolutions,
    _dropout,
    _layers,
    _losses,
    _module,
    _norms,
    _pooling,
    _recurrent,
    _shapes,
    _transformer,
)
from .._settings import repeated

_BASES = (
    "_BatchNorm",
    "_ConvNd",
    "_DropoutNd",
    "_InstanceNorm",
    "_Loss",
    "_NormBase",
    "_WeightedLoss",
)


def _ntuple(count: int) -> Any:
    return lambda value: repeated(value, count)


def _publish(name: str, members: dict[str, Any]) -> None:
    globals()[name] = importable(f"{__name__}.{name}", **members)
    globals().update({key: value for key, value in members.items() if key[0] != "_"})


for _names, _sources in {
    "activation transformer": (_activations, _transformer),
    "batchnorm instancenorm normalization": (_norms,),
    "container": (_containers,),
    "conv": (_convolutions,),
    "distance loss": (_losses,),
    "dropout": (_dropout,),
    "flatten fold padding pixelshuffle upsampling": (_shapes,),
    "linear sparse": (_layers,),
    "module": (_module,),
    "pooling": (_pooling,),
    "rnn": (_recurrent,),
}.items():
    _classes = {
        name: value
        for source in _sources
        for name, value in vars(source).items()
        if name in (*vars(source).get("__all__", ["Module"]), *_BASES)
    }
    for _name in _names.split():
        _publish(_name, _classes)
_publish(
    "utils", {"_ntuple": _ntuple, "_single": _ntuple(1), "_pair": _ntuple(2), "_triple": _ntuple(3)}
)


if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
