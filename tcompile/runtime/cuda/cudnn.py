"""Attention and convolutions in cuDNN, through NVIDIA's front end."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from ...ir.dtypes import DType, float32, float64
from ...ir.extern import Strided
from ...ir.layout import strides_in_order
from ...ir.routines import ALIGNMENT, AttentionBackward, AttentionForward, Convolution
from ...machine.chips import Chip
from .calls import Argument, At, NativeCall
from .provider import LibraryError, LibraryMissing, Problem, Refused

_TYPES = {"float16": "HALF", "bfloat16": "BFLOAT16", "float32": "FLOAT", "float64": "DOUBLE"}
OLDEST_FOR_ATTENTION = 91501  # before it, results are wrong in too many cases to list


@cache
def load() -> ModuleType:
    """The front end, on the cuDNN that this process has already, or else on the wheel's."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        if find_spec("cudnn") is None:  # then the large libraries need not be loaded
            raise LibraryMissing("cuDNN's front end is not installed")
        for name in ("cudart", "nvrtc", "cublasLt", "cudnn"):  # cuDNN looks for these by name
            load_nvidia_dynamic_lib(name)
        import cudnn
    except (ImportError, OSError, RuntimeError) as error:
        raise LibraryMissing(str(error).partition("\n")[0]) from None
    return cudnn


def version_name(version: int) -> str:
    return f"cuDNN {version // 10000}.{version // 100 % 100}.{version % 100}"


def check_known_faults(problem: Problem, version: int, chip: Chip) -> None:
    """Raises `Refused` for what cuDNN accepts and gets wrong, by whatever way it is called."""
    if problem.alignment < ALIGNMENT:
        raise Refused(f"its operands do not start at multiples of {ALIGNMENT} bytes")
    if isinstance(problem.routine, AttentionForward):
        if version < OLDEST_FOR_ATTENTION:
            raise Refused(f"attention needs {version_name(OLDEST_FOR_ATTENTION)} or later")
        if min(x.shape[2] for x in problem.operands) < 2:
            raise Refused("attention over one position has known faults")
        has_wide_values = problem.operands[0].shape[3] <= 128 < problem.operands[2].shape[3]
        if has_wide_values and int(chip.architecture) // 10 == 10 and 92301 <= version < 92900:
            raise Refused("on this GPU it reads the keys in place of values of over 128 features")


class Cudnn:
    """The `Provider` for cuDNN on one GPU."""

    def __init__(self, frontend: ModuleType, chip: Chip) -> None:
        self.frontend, self.chip, self.version = frontend, chip, frontend.backend_version()
        self.name = f"{version_name(self.version)} with front end {frontend.__version__}"
        self._handle: Any = None

    @property
    def handle(self) -> Any:
        if self._handle is None:
            self._handle = self.frontend.create_handle()
        return self._handle

    def new_graph(self, **types: Any) -> Any:
        return self.frontend.pygraph(handle=self.handle, **types)

    def plan(self, problem: Problem) -> _Graph:
        check_known_faults(problem, self.version, self.chip)
        try:
            return _Graph(self, problem)
        except self.frontend.cudnnGraphNotSupportedError as error:
            raise Refused(str(error).partition("\n")[0]) from None
        except (RuntimeError, ValueError, TypeError, AttributeError) as error:
            raise LibraryError(f"planning failed: {error}") from error


class _Graph:
    """The plan of one attention or convolution: a graph of cuDNN's front end, built and ready."""

    can_be_captured = True

    def __init__(self, cudnn: Cudnn, problem: Problem) -> None:
        self._cudnn, frontend, dtype = cudnn, cudnn.frontend, problem.operands[0].dtype
        wide = self._type(float64 if dtype is float64 else float32)
        graph = self._graph = cudnn.new_graph(
            io_data_type=self._type(dtype), intermediate_data_type=wide, compute_data_type=wide
        )
        inputs = [
            graph.tensor(
                dim=list(x.shape), stride=_strides(problem, x), data_type=self._type(x.dtype)
            )
            for x in problem.operands
        ]
        is_convolution = isinstance(problem.routine, Convolution)
        outputs = (self._convolution if is_convolution else self._attention)(problem, inputs)
        for output, x in zip(outputs, problem.results):
            output.set_output(True).set_dim(list(x.shape)).set_stride(_strides(problem, x))
            output.set_data_type(self._type(x.dtype))
        self._tensors = [*inputs, *outputs]

        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([frontend.heur_mode.A, frontend.heur_mode.FALLBACK])
        self._bar_engines(problem)
        graph.check_support()
        graph.build_plans()
        if graph.selected_engine is not None:
            raise Refused("only one of the front end's own engines takes it")
        self.workspace_bytes = graph.get_workspace_size()

    def _type(self, dtype: DType) -> Any:
        return getattr(self._cudnn.frontend.data_type, _TYPES[dtype.name])

    def _attention(self, problem: Problem, inputs: list[Any]) -> Sequence[Any]:
        routine = problem.routine
        assert isinstance(routine, AttentionForward)
        given = dict(zip(("q", "k", "v", "o", "dO", "stats"), inputs), attn_scale=routine.scale)
        if routine.causal:
            given["diagonal_band_right_bound"] = 0
        if routine.window is not None:
            given["diagonal_band_left_bound"] = routine.window
        if isinstance(routine, AttentionBackward):
            return self._graph.sdpa_backward(**given)
        return self._graph.sdpa(**given, generate_stats=True)

    def _convolution(self, problem: Problem, inputs: list[Any]) -> Sequence[Any]:
        routine = problem.routine
        assert isinstance(routine, Convolution)
        shapes = [x.shape for x in routine.roles(problem.operands, problem.results)]
        after = routine.padding_after(*shapes)
        if min(*routine.before, *after) < 0:
            raise Refused("its padding is negative")
        method, *names = {
            "output": ("conv_fprop", "image", "weight"),
            "image": ("conv_dgrad", "loss", "filter"),
            "weight": ("conv_wgrad", "image", "loss"),
        }[routine.gives]
        made = getattr(self._graph, method)(
            **dict(zip(names, inputs)),
            pre_padding=list(routine.before),
            post_padding=list(after),
            stride=list(routine.stride),
            dilation=list(routine.dilation),
        )
        return [made]

    def _bar_engines(self, problem: Problem) -> None:
        """Rule out the engines that would break a setting, or that PyTorch has found to be wrong."""
        routine, settings, graph = problem.routine, problem.settings, self._graph
        if not isinstance(routine, Convolution):
            graph.deselect_engines(["sdpa_"])  # the front end's own, which compile for minutes
            return
        note = self._cudnn.frontend.numerical_note
        notes = [note.DOWN_CONVERT_INPUTS]
        if problem.operands[0].dtype is float32 and not settings.matmul_tf32:
            notes.append(note.TENSOR_CORE)
        if settings.deterministic or settings.deterministic_convolution:
            notes.append(note.NONDETERMINISTIC)
        graph.deselect_numeric_notes(notes)

        version, architecture = self._cudnn.version, self._cudnn.chip.architecture
        is_forward, is_3d = routine.gives == "output", len(routine.stride) == 3
        faulty = {
            5: is_forward and version == 92301 and architecture == 86,
            58: is_forward and version >= 92300 and architecture == 120,
            63: not is_forward and version >= 92300 and architecture == 120,
            23: is_3d and (routine.gives == "image" or (is_forward and version < 91500)),
        }
        # A name is matched as a substring, and a plan's name goes on with "_" and its knobs.
        graph.deselect_engines([f"eng{number}_" for number, holds in faulty.items() if holds])

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        cudnn = self._cudnn
        try:
            cudnn.frontend.set_stream(cudnn.handle, stream)
            self._graph.execute(dict(zip(self._tensors, addresses)), workspace, handle=cudnn.handle)
        except (RuntimeError, ValueError, TypeError) as error:
            raise LibraryError(f"executing failed: {error}") from error

    def calls(self, addresses: Sequence[At], workspace: Argument, stream: At) -> list[NativeCall]:
        return []  # the front end is called from Python


def _strides(problem: Problem, x: Strided) -> list[int]:
    """A tensor's strides for cuDNN, which reads a layout off those of dimensions of size 1 too."""
    if isinstance(problem.routine, Convolution):
        return list(strides_in_order(x.shape, problem.routine.order))
    if x.dtype is float32:  # the log-sum-exp
        return list(strides_in_order(x.shape, range(4)))
    whole = max(size * stride for size, stride in zip(x.shape, x.strides) if size > 1)
    return [stride if size > 1 else whole for size, stride in zip(x.shape, x.strides)]
