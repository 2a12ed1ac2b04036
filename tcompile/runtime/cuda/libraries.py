"""The libraries of one GPU: which are there, which can be trusted, and the plans made so far."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from ...machine.options import Libraries
from ..bounded import BoundedDict
from ..counters import log
from . import cublas, cudnn, verdicts
from .provider import LibraryError, LibraryMissing, Planned, Problem, Provider, Refused

if TYPE_CHECKING:
    from .device import Gpu

MOST_PLANS = 4096
MOST_WAITING = 4096  # sizes that have no library plan yet


class seams:
    """The PyTorch back end installs a provider here that calls cuDNN through PyTorch's operators."""

    through_pytorch: Callable[[Gpu], Provider]


@dataclass(frozen=True, repr=False)
class _OnDemand:
    """Reads as `Libraries` does, and loads each when it is asked about. That takes 0.2 s or more."""

    owner: GpuLibraries
    under_pytorch: bool

    @property
    def cublas(self) -> bool:
        return self.owner.provider("cublas") is not None

    @property
    def cudnn(self) -> bool:
        if self.owner.provider("cudnn") is not None:
            return True
        return self.under_pytorch and self.owner.provider("pytorch") is not None

    @property
    def sliding_windows(self) -> bool:
        return self.owner.provider("cudnn") is not None

    def __repr__(self) -> str:
        """A cache key has all the answers, unless `with_libraries_for` has left some out."""
        return repr(Libraries(*(getattr(self, name) for name in Libraries._fields)))


class GpuLibraries:
    """Loads one GPU's providers, checks them on samples, and keeps the plans that they make."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.missing: dict[str, str] = {}  # why, for each provider that cannot be had
        self._providers: dict[str, Provider] = {}
        self._plans = BoundedDict[tuple[Problem, bool], tuple[Provider, Planned] | None](MOST_PLANS)
        # What is wrong with a kind of call, if anything, by the provider's name and a sample.
        self._faults: dict[tuple[str, Problem], str | None] = {}
        # For sizes that have no plan yet: the time that generated kernels have lost over them.
        self.seconds_lost = BoundedDict[Problem, float](MOST_WAITING)

    def provider(self, name: str) -> Provider | None:
        """The provider of "cublas", "cudnn" or "pytorch", which is loaded when it is first asked for."""
        gpu = self._gpu
        if name not in self._providers and name not in self.missing:
            try:
                if name == "cublas":
                    self._providers[name] = cublas.Cublas(cublas.load(), gpu.chip)
                elif name == "cudnn":
                    self._providers[name] = cudnn.Cudnn(cudnn.load(), gpu.chip)
                else:
                    self._providers[name] = seams.through_pytorch(gpu)
            except LibraryMissing as error:
                self.missing[name] = str(error)
        return self._providers.get(name)

    def available(self, under_pytorch: bool) -> Libraries:
        return cast(Libraries, _OnDemand(self, under_pytorch))

    def has_plan(self, problem: Problem, under_pytorch: bool) -> bool:
        return (problem, under_pytorch) in self._plans

    def plan(self, problem: Problem, under_pytorch: bool) -> tuple[Provider, Planned] | None:
        """A plan from the first provider that is trusted with this kind of problem and takes it, or
        None.
        """
        key = problem, under_pytorch
        if key not in self._plans:
            self._plans[key] = self._new_plan(problem, under_pytorch)
        return self._plans[key]

    def _new_plan(self, problem: Problem, under_pytorch: bool) -> tuple[Provider, Planned] | None:
        names = [problem.routine.library]
        if under_pytorch and names == ["cudnn"]:
            names.append("pytorch")
        for provider in filter(None, map(self.provider, names)):
            if not self.trusts(provider, problem):
                continue
            try:
                planned = provider.plan(problem)
            except Refused as refusal:
                said = f"{provider.name} refuses {problem}: {refusal}"
                log("kernels", said.__str__)
            except LibraryError as error:
                self.distrust(provider, problem, str(error))
            else:
                return provider, planned
        return None

    def trusts(self, provider: Provider, problem: Problem) -> bool:
        sample = verdicts.sample_of(problem)
        if (provider.name, sample) not in self._faults:
            fault = verdicts.fault_of(self._gpu, provider, sample)
            self._faults[provider.name, sample] = None
            if fault is not None:
                self.distrust(provider, problem, fault)
        return self._faults[provider.name, sample] is None

    def faults(self, provider: Provider) -> dict[str, str]:
        """The faults that this process has found in a provider, by a sample of the kind of call."""
        own = (
            (str(sample), x) for (name, sample), x in self._faults.items() if name == provider.name
        )
        return {sample: fault for sample, fault in own if fault is not None}

    def distrust(self, provider: Provider, problem: Problem, fault: str) -> None:
        """Stop using a provider for this kind of problem, for the rest of the process."""
        is_first = not self.faults(provider)
        self._faults[provider.name, verdicts.sample_of(problem)] = fault
        for key, found in list(self._plans.items()):
            if found is not None and found[0] is provider:
                del self._plans[key]
        message = f"{provider.name} is not used for calls like {problem}, since {fault}"
        log("kernels", message.__str__)
        if is_first:
            warnings.warn(
                f"{message}. Generated kernels run in their place, and may be slower. "
                "`tcompile doctor` lists all such calls.",
                stacklevel=1,
            )
