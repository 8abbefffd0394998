"""Every private name of torch, Triton and transformers that the package relies on.

A name that is gone costs speed at most. `names.py` lists each with the feature that needs it, and
that feature then steps aside with one warning. A question that can no longer be answered gets the
slow answer, and a function such as `hooks_obstacle` gives the reason.

Each name has a canary in tests/test_compat.py, so that a release which changes one fails there.
"""

from .compiler import constant_when_compiled
from .names import ASSISTED_SEARCH, MOVE_METHOD, SEARCH_METHODS
from .patches import is_own_function, is_unpatched, overrides_blocks
from .probes import has_been_reported, missing_features
from .torch_hooks import (
    FSDP_HOOKS,
    global_hooks,
    has_hooks,
    has_own_forward,
    hooks_obstacle,
    is_watched,
    remove_load_hooks,
)
from .torch_modes import (
    dispatch_mode_obstacle,
    in_dispatch_mode,
    in_forward_mode,
    in_func_transform,
    is_tracer_tensor,
    may_be_recomputed,
    unseen_recomputation,
    unseen_transforms,
    values_obstacle,
)
from .torch_modules import (
    DynamicModule,
    children,
    is_replica,
    own_parameters,
    replica,
    replica_obstacle,
    tensor_tables,
    version_of,
    weight_and_bias,
)
from .torch_onednn import (
    onednn_int8_linear,
    onednn_linear,
    onednn_obstacle,
    onednn_pack,
    onednn_takes,
)
from .torch_pools import PoolHandle, allocating_from, graph_obstacle, stop_allocating_from
from .torch_shortcuts import (
    below_autograd,
    below_autograd_obstacle,
    copy_all,
    current_stream,
    empty_matrix,
    empty_vector,
    spin_gpu,
)
from .transformers_generate import (
    changes_loop,
    changes_search,
    entry_obstacle,
    is_users_cache,
    loop_obstacle,
    special_ids,
    step_obstacle,
)
from .transformers_models import (
    attention_obstacle,
    changes_masks,
    checkpoint_function,
    float32_modules,
    foreign_attention,
    masks_obstacle,
    mpnet_buckets,
    parts_packed_sequences,
    t5_buckets,
    t5_shift,
    uses_eager_attention,
    uses_flash_attention,
)
from .transformers_trainer import optional_label, trainer_call
from .triton_kernels import triton_launcher, triton_parameters

__all__ = [
    "ASSISTED_SEARCH",
    "FSDP_HOOKS",
    "MOVE_METHOD",
    "SEARCH_METHODS",
    "DynamicModule",
    "PoolHandle",
    "allocating_from",
    "attention_obstacle",
    "below_autograd",
    "below_autograd_obstacle",
    "changes_loop",
    "changes_masks",
    "changes_search",
    "checkpoint_function",
    "children",
    "constant_when_compiled",
    "copy_all",
    "current_stream",
    "dispatch_mode_obstacle",
    "empty_matrix",
    "empty_vector",
    "entry_obstacle",
    "float32_modules",
    "foreign_attention",
    "global_hooks",
    "graph_obstacle",
    "has_been_reported",
    "has_hooks",
    "has_own_forward",
    "hooks_obstacle",
    "in_dispatch_mode",
    "in_forward_mode",
    "in_func_transform",
    "is_own_function",
    "is_replica",
    "is_tracer_tensor",
    "is_unpatched",
    "is_users_cache",
    "is_watched",
    "loop_obstacle",
    "masks_obstacle",
    "may_be_recomputed",
    "missing_features",
    "mpnet_buckets",
    "onednn_int8_linear",
    "onednn_linear",
    "onednn_obstacle",
    "onednn_pack",
    "onednn_takes",
    "optional_label",
    "overrides_blocks",
    "own_parameters",
    "parts_packed_sequences",
    "remove_load_hooks",
    "replica",
    "replica_obstacle",
    "special_ids",
    "spin_gpu",
    "step_obstacle",
    "stop_allocating_from",
    "t5_buckets",
    "t5_shift",
    "tensor_tables",
    "trainer_call",
    "triton_launcher",
    "triton_parameters",
    "unseen_recomputation",
    "unseen_transforms",
    "uses_eager_attention",
    "uses_flash_attention",
    "values_obstacle",
    "version_of",
    "weight_and_bias",
]
