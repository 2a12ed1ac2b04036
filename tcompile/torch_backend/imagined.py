"""For reports: PyTorch's tensors without values, and a count of their memory."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .memory import HOST
from .tensors import Planning


class Ledger:
    """Counts the bytes of things for as long as they live."""

    def __init__(self) -> None:
        self.live = self.most = 0

    def count(self, owner: object, nbytes: int) -> None:
        self.live += nbytes
        self.most = max(self.most, self.live)
        weakref.finalize(owner, self._release, nbytes)

    def _release(self, nbytes: int) -> None:
        self.live -= nbytes


class Imagined(Planning):
    """A mode in which operators give fake tensors, whose memory the ledger counts.

    A real tensor is read as a fake twin, so nothing ever changes it.
    """

    def __init__(self, names: Mapping[int, str]) -> None:
        """`names` are those of real tensors, by their ids."""
        super().__init__(allow_non_fake_inputs=True)
        self._allow_unsafe_data_ptr_access = False  # or a user's kernel could be launched on null
        self.ledger, self._names = Ledger(), names
        self.twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by the real one's id
        self.names: dict[int, str] = {}  # by the twin's id
        self._known = weakref.WeakSet[torch.UntypedStorage]()
        self._is_inside = False

    def twin(self, x: torch.Tensor) -> torch.Tensor:
        if isinstance(x, FakeTensor):
            return x
        if id(x) not in self.twins:
            with patch.object(self, "_is_inside", True):
                fake = self.from_tensor(x, static_shapes=True)
            vars(fake).update({k: v for k, v in vars(x).items() if k.startswith("_dynamo_")})
            self.twins[id(x)] = x, fake
            self._known.update(storages_in(fake))
            if id(x) in self._names:
                self.names[id(fake)] = self._names[id(x)]
        return self.twins[id(x)][1]

    def replace_weights(self, module: torch.nn.Module) -> None:
        """Replace a module's weights by their fake twins, for code that runs outside Dynamo's graphs.

        The caller puts them back.
        """
        for table in (module._parameters, module._buffers, vars(module)):
            for name, x in table.items():
                if isinstance(x, torch.Tensor):
                    table[name] = self.twin(x)

    def memory(self, nbytes: int, counted: int) -> torch.Tensor:
        """A fake tensor of `nbytes` bytes, for which the ledger counts `counted`."""
        with patch.object(self, "_is_inside", True):
            x = torch.empty(nbytes, dtype=torch.uint8, device=HOST)
        self._known.add(x.untyped_storage())
        self.ledger.count(x.untyped_storage(), counted)
        return x

    def dispatch(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Run an operator on fake twins of its tensors, and count the new memory of its results."""
        if self._is_inside or func is torch.ops.prim.device.default:
            return super().dispatch(func, types, args, kwargs or {})
        if func is not torch.ops.aten.lift_fresh.default:  # which keeps a constant's value
            args, kwargs = tree_map_only(torch.Tensor, self.twin, (args, kwargs))
        if kwargs and kwargs.get("device") is not None:
            kwargs = kwargs | {"device": HOST}
        self._is_inside = True  # what an operator is made of takes no memory on a GPU
        try:
            result = super().dispatch(func, types, args, kwargs or {})
        finally:
            self._is_inside = False
        for storage in storages_in(result):
            if storage not in self._known:
                self._known.add(storage)
                self.ledger.count(storage, storage.nbytes())
        return result


def storages_in(value: object) -> list[torch.UntypedStorage]:
    tensors = [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]
    return [x.untyped_storage() for x in tensors if x.layout is torch.strided]
