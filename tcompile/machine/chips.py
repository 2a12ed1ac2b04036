"""The chips that code is compiled for. `python -m benchmarks.calibrate` refits their figures."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from .costs import Costs
from .processor import Processor

DATA = Path(__file__).with_name("chips.json")


@dataclass(frozen=True)
class TileLimits:
    """What a GPU offers a generated matmul. `tiling.py` chooses within it."""

    largest: int = 0  # the sums that one program can hold
    largest_without_tensor_cores: int = 0
    fewest_rows: int = 0  # of a tile, for the quickest instructions
    stages: int = 0  # the most steps that are worth loading ahead
    operand_bytes_per_second: float = 0.0  # from the L2 cache to all units' shared memory
    has_descriptors: bool = False  # whether hardware copies whole blocks there: NVIDIA's TMA


@dataclass(frozen=True)
class Chip:
    """A CPU or a GPU as the compiler sees it: its limits, and the figures for the cost model."""

    name: str
    vendor: str  # "cpu", or as Triton says: "cuda" or "hip"
    architecture: int | str
    warp_size: int
    shared_bytes: int  # the most that one program may ask for
    units: int  # multiprocessors, or cores
    source: str  # where its costs come from
    costs: Costs
    tiles: TileLimits
    processor: Processor = field(default_factory=Processor)  # of a CPU
    memory_bytes: int | None = None  # as its maker says; only reports read it


CHIPS = {
    target: Chip(
        **entry | {"costs": Costs(**entry["costs"]), "tiles": TileLimits(**entry.get("tiles", {}))}
    )
    for target, entry in json.loads(DATA.read_text()).items()
}


def nearest_target(capability: int) -> str:
    """The listed chip whose costs stand in for an NVIDIA GPU's.

    Only ratios of costs decide anything, and those of consumer cards are nearest to the A100's.
    """
    return {9: "sm_90", 10: "sm_100"}.get(capability // 10, "sm_80")


def nvidia_chip(capability: int, shared_bytes: int, units: int) -> Chip:
    known = CHIPS[nearest_target(capability)]
    return replace(known, architecture=capability, shared_bytes=shared_bytes, units=units)
