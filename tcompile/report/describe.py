"""A compiled graph as plain data: what `to_dict()` and `--json` give. See docs/guide/formats.md."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from ..ir import primitives as P
from ..ir.graph import can_fuse, rounded_product, size_hint
from ..ir.primitives import Kind
from ..ir.sym import hint
from ..ir.user import user_routine
from ..machine.chips import CHIPS
from ..machine.options import CompileOptions
from ..runtime.plan import Launch, LibraryCall
from ..runtime.triton import installation
from ..runtime.triton import toolchain as triton_toolchain
from ..runtime.triton.function import TritonFunction
from ..runtime.triton.toolchain import Binary
from .joint import JointView, Value, place
from .pointers import named_source, pointer_names
from .users import users_binary, users_entry

Data = dict[str, Any]
# Wraps the kernels that are about to be built, to show progress.
Tracker = Callable[[list[TritonFunction]], Iterable[TritonFunction]]
LIBRARIES = {"cublas": "cuBLAS", "cudnn": "cuDNN"}
FORMAT = 1  # keys may be added; a change of meaning raises this


def has_triton() -> bool:
    return installation.folder() is not None


def heading(function: str, target: str) -> Data:
    chip = CHIPS[target]
    return {
        "format": FORMAT,
        "function": function,
        "target": target,
        "machine": {"name": chip.name, "source": chip.source, **asdict(chip.costs)},
    }


def describe(joint: JointView, track: Tracker | None = iter) -> Data:
    """One graph's entry in a report.

    With no `track`, no GPU binary is built, and the figures that come from one are None.
    """
    symbols, region = joint.region.context.sizes.values, joint.region
    launches = [launch for half in joint.halves.values() for launch in half.plan.launches]
    codes = list(dict.fromkeys(x.code for x in launches if isinstance(x.code, TritonFunction)))
    binaries = {}
    if track and has_triton():
        triton_toolchain.start_building(codes, joint.options.chip)
        binaries = {code: triton_toolchain.build(code, joint.options.chip) for code in track(codes)}
    saved, pointers = _saved(joint), pointer_names(joint)
    live = {"forward": joint.live_bytes(joint.forward, symbols)}
    if joint.backward is not None:
        # Backward holds the forward's results, and lets a saved value go after its last use.
        results = sum(size_hint(x.node) for x in joint.forward.outputs[: len(region.storages)])
        live["backward"] = [results + n for n in joint.live_bytes(joint.backward, symbols)]
    data: Data = {
        "saved_bytes": sum(entry["bytes"] for entry in saved if not entry["is_input"]),
        "peak_bytes": max((n for half in live.values() for n in half), default=0),
        "symbols": dict(symbols),
        "forward": [],
        "backward": [],
        "saved": saved,
        "split": None if joint.split is None else _split(joint),
        "recomputed": _recomputed(joint),
        "rewrites": [],
        "not_in_library": [],
        "host_waits": sum(each.host_waits() for each in joint.regions),
        "nodes": _nodes(joint),
    }
    sources: dict[TritonFunction, str] = {}
    for name, half in joint.halves.items():
        for number, (launch, values) in enumerate(zip(half.plan.launches, half.computed)):
            code = launch.code
            binary = binaries.get(code) if isinstance(code, TritonFunction) else None
            if launch.kind == "user" and track:
                binary = users_binary(launch, symbols, joint.options.chip)
            kernel = {"id": f"{name[0]}{number}", **_kernel(launch, binary, values, joint.options)}
            if launch.kind == "user":
                kernel |= users_entry(launch, symbols)
            if isinstance(code, TritonFunction):
                if code not in sources:
                    sources[code] = named_source(launch, binary, pointers[code])
                kernel["source"] = sources[code]
            if name == "backward" and joint.split is not None:
                kernel["part"] = 1 if number < joint.split.first_launches else 2
            data[name].append(kernel | {"live_bytes": live[name][number]})
        for note in half.plan.notes:
            about = {"half": name, "reason": note.obstacle, **place(note.origin)}
            if note.rewrite in LIBRARIES:
                data["not_in_library"].append({"library": note.rewrite, **about})
            else:
                fired = note.obstacle is None
                data["rewrites"].append({"name": note.rewrite, "fired": fired, **about})
    return data


def kernel_provenance(values: list[Value]) -> Data:
    """The operators and the user's lines that a kernel computes.

    Views and constants count only in a kernel that has nothing else.
    """
    working = [v for v in values if v.node.op.kind is not Kind.VIEW and not v.is_constant]
    places = {tuple(p.values()): p for p in (place(value.origin) for value in working or values)}
    return {
        "ops": list(dict.fromkeys(value.operator for value in working or values)),
        "lines": [places[key] for key in sorted(key for key in places if key[0])],
    }


def library_of(launch: Launch) -> str | None:
    return launch.code.routine.library if isinstance(launch.code, LibraryCall) else None


def _kernel(
    launch: Launch, binary: Binary | None, values: list[Value], options: CompileOptions
) -> Data:
    """One launch's entry in a report: what it computes, its traffic, and its estimated time."""
    is_library, library = launch.kind in ("library", "user"), library_of(launch)
    if isinstance(launch.code, LibraryCall):
        options = options.for_routine(launch.code.routine)
    tf32 = options.settings.matmul_tf32
    source = launch.source
    seconds, bound = options.costs.launch(launch.work, tf32=tf32, in_library=is_library)
    return {
        "name": launch.name,
        "kind": launch.kind,
        "library": library,
        "user": False,
        "programs": None if is_library else hint(launch.scalars[0]),
        **kernel_provenance(values),
        "bytes_read": launch.work.bytes_read,
        "bytes_written": launch.work.bytes_written,
        "flops": launch.work.flops,
        "flops_run": launch.work.flops - launch.work.flops_skipped,
        **{key: getattr(binary, key, None) for key in ("registers", "spill_bytes", "shared_bytes")},
        "estimated_seconds": seconds,
        "bound_by": bound,
        "nodes": [value.number for value in values],
        "source": source,
    }


def _saved(joint: JointView) -> list[Data]:
    """An entry for each value that is saved for the backward, with the reason why."""
    used = set(joint.backward.inputs if joint.backward else joint.kept)
    products = [v for v in joint.values if "backward" in v.halves and v.node.op is P.Matmul]
    multiplied = {_viewed(x) for value in products for x in value.inputs}

    def reason(value: Value, is_input: bool, is_output: bool) -> str:
        if value not in used:
            return "only a higher derivative, or a check for in-place changes, needs it"
        if is_input or is_output:
            return f"it is an {'input' if is_input else 'output'}, and in memory anyway"
        if not can_fuse(value.node):
            op = (rounded_product(value.node) or value.node).op
            name = "library call" if op is P.Result else op.name
            if op is P.Result and user_routine(value.node.inputs[0]):
                name = "call of your own code"
            return f"computing it again would repeat a {name}"
        if value in multiplied:
            return "a matmul in backward reads it from memory"
        return "it costs less to keep than what it is computed from"

    outputs = len(joint.region.storages)
    return [
        {
            "node": value.number,
            "name": value.name,
            "op": None if kept.is_source else value.operator,
            "type": value.type,
            "bytes": size_hint(value.node),
            "is_input": kept.is_source,
            "reason": reason(value, kept.is_source, kept.place < outputs),
            **place(value.origin),
        }
        for kept, value in zip(joint.region.saved, joint.kept)
    ]


def _split(joint: JointView) -> Data:
    kept = [
        {
            "node": value.number,
            "op": value.operator if value.halves else value.name,
            "type": value.type,
            "bytes": size_hint(value.node),
            "is_input": value in joint.forward.inputs,
            **place(value.origin),
        }
        for value in joint.kept_for_finish()
    ]
    return {"kept_bytes": sum(x["bytes"] for x in kept if not x["is_input"]), "kept": kept}


def _viewed(value: Value) -> Value:
    while value.node.op.kind is Kind.VIEW:
        value = value.inputs[0]
    return value


def _recomputed(joint: JointView) -> list[Data]:
    calls: dict[int, Data] = {}
    for value in joint.values:
        if value.is_recomputed and value.node.op.kind is not Kind.VIEW and not value.is_constant:
            blank = {"op": value.operator, "nodes": [], **place(value.origin)}
            calls.setdefault(id(value.origin), blank)["nodes"].append(value.number)
    return list(calls.values())


def _nodes(joint: JointView) -> list[Data]:
    """The joint graph. Nodes with one `call` come from one operator of the user's."""
    origins = [getattr(value.origin, "forward", None) or value.origin for value in joint.values]
    calls = {key: number for number, key in enumerate(dict.fromkeys(map(id, origins)))}
    return [
        {
            "name": value.name,
            "primitive": value.node.op.name,
            "type": value.type,
            "arguments": value.arguments if value.halves else [],
            "inputs": [x.number for x in value.inputs],
            "halves": sorted(value.halves, reverse=True),
            "op": value.operator if value.halves else None,
            "call": None if origin is None else calls[id(origin)],
            "is_gradient": value.is_gradient,
            "is_constant": value.is_constant,
            **place(value.origin),
        }
        for value, origin in zip(joint.values, origins)
    ]
