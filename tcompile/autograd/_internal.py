"""What tcompile's other packages may import from `autograd`, beside its public names."""

from ._api import (
    BackwardRequest,
    Endpoint,
    edges_of,
    filled_like,
    grad,
    register_hook,
    register_post_accumulate_grad_hook,
    retain_grad,
    retains_grad,
    tensor_backward,
)
from ._basis import unit_vectors
from ._derivative import Formula, FormulaNode, derivative, in_float32, with_derivative
from ._engine import BackwardPass, reachable, run_backward
from ._function_transforms import tangents_of_arguments
from ._inplace import (
    assign,
    check_history_may_change,
    forbid_watching,
    is_recorded,
    overwritten,
    rebase,
    update,
)
from ._levels import (
    differentiating,
    finish_transform,
    is_level_taken,
    running_transforms,
    start_transform,
)
from ._modes import enable_grad, is_grad_enabled, set_grad_enabled
from ._node import (
    AccumulateGrad,
    Edge,
    Grads,
    GraphFreed,
    Hooks,
    Node,
    RemovableHandle,
    SavedTensor,
    accumulate,
    changed_in_place,
    edge_of,
    grad_laid_out_for,
    graph_freed,
    next_sequence,
    pack,
)
from ._plain_backward import is_transformed, on_plain_gradients
from ._rules import SplitBackward, matmul_like, shifted
from ._tangents import (
    Dual,
    Tangents,
    dual_numbers,
    dual_of,
    forget_tangents,
    has_tangents,
    is_differentiated,
    primal_of,
    tangents_of,
    with_tangent,
    with_tangents_of,
)
from ._variables import released, variable
from ._vmap import (
    check_randomness,
    finish_vmap,
    is_mapped,
    mapping,
    one_sample,
    results_of_vmap,
    running_vmaps,
    stacked_samples,
    start_vmap,
)
from .function import (
    Refusal,
    attach,
    backward_of,
    forget_marked_tensors,
    is_once_differentiable,
    locked_view,
    marks_of,
    save_attributes,
)
