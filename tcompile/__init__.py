"""tcompile: an autograd compiler for training, spelled as PyTorch is."""

from math import e, inf, nan, pi
from typing import TYPE_CHECKING as _TYPE_CHECKING

from .ops import methods as _methods  # isort: skip # gives Tensor its methods

from . import autograd, backends, linalg, random, special
from . import integrations as _integrations
from .autograd import enable_grad, inference_mode, no_grad, set_grad_enabled
from .autograd._modes import is_anomaly_enabled, is_grad_enabled, is_inference_mode_enabled
from .backends import (
    are_deterministic_algorithms_enabled,
    get_float32_matmul_precision,
    set_float32_matmul_precision,
    use_deterministic_algorithms,
)
from .core.tensor import Tensor
from .ir.dtypes import DType as dtype
from .ir.dtypes import (
    bfloat16,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    uint8,
)
from .ir.dtypes import bool_ as bool
from .ir.layout import Device as device
from .ir.layout import Size
from .ops import deferred as _deferred
from .ops import foreach as _foreach
from .ops import missing as _missing
from .ops import spellings as _spellings
from .ops.activation import celu, hardshrink, prelu, selu, threshold
from .ops.autocast_mode import autocast, get_autocast_dtype, is_autocast_enabled
from .ops.complex import *
from .ops.convert import *
from .ops.convolution import *
from .ops.creation import *
from .ops.defaults import *
from .ops.distributions import *
from .ops.einsum import *
from .ops.exchange import *
from .ops.formats import *
from .ops.grouped import _grouped_mm as _grouped_mm
from .ops.history import *
from .ops.indexing import *
from .ops.layers import bilinear
from .ops.legacy import *
from .ops.limits import *
from .ops.linalg import *
from .ops.margins import cosine_similarity, pairwise_distance
from .ops.maths import *
from .ops.normalization import group_norm, layer_norm, rms_norm
from .ops.norms import *
from .ops.order import *
from .ops.pointwise import *
from .ops.pooling import adaptive_avg_pool1d, avg_pool1d, max_pool1d, max_pool2d, max_pool3d
from .ops.printing import *
from .ops.random import *
from .ops.ranges import record_function as _record_function
from .ops.rearrange import *
from .ops.reduction import *
from .ops.resample import channel_shuffle, pixel_shuffle, pixel_unshuffle
from .ops.scans import *
from .ops.scatter import *
from .ops.shape import *
from .ops.solvers import *
from .ops.special import *
from .ops.statistics import *
from .runtime.counters import stats
from .runtime.cpu.threads import get_num_threads, set_num_threads
from .runtime.devices import empty_cache
from .version import __version__

half, float, double = float16, float32, float64
cfloat, cdouble = complex64, complex128
short, int, long = int16, int32, int64
newaxis = None
clamp_, relu_, sigmoid_, tanh_ = Tensor.clamp_, Tensor.relu_, Tensor.sigmoid_, Tensor.tanh_
exp_, index_put_, nan_to_num_ = Tensor.exp_, Tensor.index_put_, Tensor.nan_to_num_

vars(autograd)["profiler"] = _deferred.importable(
    "tcompile.autograd.profiler", record_function=_record_function
)
_missing.advise_on_missing_names(
    __name__, "autograd", "autograd.functional", "autograd.graph", "backends", "random"
)
globals().update(_foreach.functions())
_spellings.publish(globals())

# The rest is imported on first use. Add a name to both branches.
if _TYPE_CHECKING:
    from . import (
        _dynamo,
        _inductor,
        accelerator,
        amp,
        compiler,
        cuda,
        distributed,
        distributions,
        func,
        library,
        multiprocessing,
        nn,
        optim,
        profiler,
        safetensors,
        serialization,
        testing,
        utils,
    )
    from .amp import GradScaler
    from .capture.compile import compile
    from .capture.config import config
    from .capture.errors import CaptureError
    from .cuda import OutOfMemoryError
    from .func import vmap
    from .report.explain import explain
    from .serialization import load, save
else:
    _deferred.defer(
        globals(),
        {
            "_dynamo": ".",
            "_inductor": ".",
            "accelerator": ".",
            "amp": ".",
            "compiler": ".",
            "cuda": ".",
            "distributed": ".",
            "distributions": ".",
            "func": ".",
            "library": ".",
            "multiprocessing": ".",
            "nn": ".",
            "optim": ".",
            "profiler": ".",
            "safetensors": ".",
            "serialization": ".",
            "testing": ".",
            "utils": ".",
            "GradScaler": ".amp",
            "compile": ".capture.compile",
            "config": ".capture.config",
            "CaptureError": ".capture.errors",
            "OutOfMemoryError": ".cuda",
            "explain": ".report.explain",
            "load": ".serialization",
            "save": ".serialization",
            "vmap": ".func",
        },
    )
