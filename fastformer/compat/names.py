"""The table of every private name that we use, with the feature that needs it."""

from typing import NamedTuple


class Private(NamedTuple):
    home: str  # the path of the Python module, class or namespace that has the name
    name: str
    feature: str  # what does not happen without it
    # No class shows an attribute that is set on instances, so the code of `home` is searched.
    in_code: bool


def _attributes(home: str, feature: str, *names: str) -> list[Private]:
    return [Private(home, name, feature, in_code=False) for name in names]


def _in_code(home: str, feature: str, *names: str) -> list[Private]:
    return [Private(home, name, feature, in_code=True) for name in names]


OWN_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = (
    "_global_forward_hooks", "_global_forward_pre_hooks", "_global_backward_hooks",
    "_global_backward_pre_hooks",
)  # fmt: skip
DISPATCH_TYPES = ("_ExcludeDispatchKeyGuard", "DispatchKeySet", "DispatchKey")
DISPATCH_KEYS = ("ADInplaceOrView", "AutogradFunctionality", "AutocastCUDA")
POOL_FUNCTIONS = (
    "_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool", "_cuda_releasePool",
)  # fmt: skip
PACKED_OPS = ("_reorder_linear_weight", "_linear_pointwise")
INT8_OPS = ("qlinear_prepack", "qlinear_pointwise")

SEARCH_METHODS = ("_sample", "_beam_search")  # what `generate` of transformers ends in
ASSISTED_SEARCH = "_assisted_decoding"
MOVE_METHOD = "_apply"  # what `to`, `cuda` and `half` call, also on a module's children
# What `to` asks of each weight. It is only recognised and never used, so it needs no probe.
SHALLOW_COPY_QUERY = "_has_compatible_shallow_copy_type"
MASK_METHOD = "_create_attention_masks"
# These decide what the model is given at each step.
INPUT_METHODS = (
    "_expand_inputs_for_generation", "prepare_inputs_for_generation", "_prefill",
    "_update_model_kwargs_for_generation",
)  # fmt: skip
LOOP_METHODS = (
    "_has_unfinished_sequences", "_get_top_k_continuations", "_update_finished_beams",
    "_get_running_beams_for_next_iteration", "_check_early_stop_heuristic",
    "_beam_search_has_unfinished_sequences",
)  # fmt: skip
# Whisper's methods that read what a search returns, and the functions behind its word times.
TOKEN_TIMES, MEAN_SCORE = "_extract_token_timestamps", "_retrieve_avg_logprobs"
VERDICT = "_need_fallback"
WINDOW_METHODS = (TOKEN_TIMES, MEAN_SCORE, VERDICT, "_postprocess_outputs", "_retrieve_segment")
ALIGNMENT_FUNCTIONS = ("_median_filter", "_dynamic_time_warping")
NEXT_PROMPT = "_prepare_decoder_input_ids"

WHISPER = "transformers.models.whisper.generation_whisper"
_MODULE = "torch.nn.modules.module"
_MIXIN = "transformers.generation.utils.GenerationMixin"
_GENERATE = "transformers.generation.utils"
_PROCESSORS = "transformers.generation.logits_process"
_MODELS = "transformers.modeling_utils"
_FUSION = "fused layers"
_KERNELS = "the kernels, packed batches or frozen weights"
_GRAPHS = "CUDA graphs"
_STEP = "its own search and cached step"
_WINDOWS = "its own word times and thresholds"
_LAUNCH = "direct launches of Triton's kernels"

_TORCH = [
    *_in_code(_MODULE, f"direct access to modules, or {_GRAPHS}", "_modules", "_parameters"),
    *_in_code(_MODULE, "direct access to buffers", "_buffers"),
    *_in_code(_MODULE, _FUSION, *OWN_HOOKS),
    *_attributes(_MODULE, _FUSION, *GLOBAL_HOOKS),
    *_in_code(_MODULE, f"kept plans, frozen weights or {_GRAPHS}", "_is_replica"),
    *_attributes("torch.nn.Module", "the early refusal to move freed weights", MOVE_METHOD),
    *_attributes("torch.Tensor", f"frozen weights that last, or {_GRAPHS}", "_version"),
    *_in_code("torch._dynamo.decorators", "its quick import", "_dynamo_marked_constant"),
    *_attributes("torch", "the values of tensor subclasses on the host", "_subclasses"),
    *_attributes("torch", "copies of many tensors at once", "_foreach_copy_"),
    *_attributes(
        "torch._C", f"{_FUSION}, frozen weights or {_GRAPHS}", "_len_torch_dispatch_stack"
    ),
    *_attributes("torch._C", _KERNELS, "_are_functorch_transforms_active"),
    *_attributes("torch.autograd.forward_ad", "the kernels or frozen weights", "_current_level"),
    *_attributes("torch._C", _GRAPHS, "_is_fwd_grad_enabled", "_current_graph_task_id"),
    *_attributes("torch._C._autograd", _GRAPHS, "_top_saved_tensors_default_hooks"),
    *_attributes("torch.nn.utils.parametrize", f"{_GRAPHS} of parametrisations", "_cache_enabled"),
    *_attributes("torch._C", _GRAPHS, *POOL_FUNCTIONS),
    *_attributes("torch._C", _FUSION, *DISPATCH_TYPES),
    *_attributes("torch._C.DispatchKey", _FUSION, *DISPATCH_KEYS),
    *_attributes("torch._C._dynamo.guards", "quick allocation", "_empty_strided_cuda"),
    *_attributes("torch._C._dynamo.guards", "the quick check of weights' forms", "TensorGuards"),
    *_attributes("torch._C", "the quick look-up of streams", "_cuda_getCurrentRawStream"),
    *_attributes("torch.cuda", "GPU timings that leave out the host", "_sleep"),
    *_attributes("torch.ops.mkldnn", "oneDNN's packed weights", *PACKED_OPS),
    *_attributes("torch.ops.mkldnn", "oneDNN in bfloat16", "_is_mkldnn_bf16_supported"),
    *_attributes("torch.ops.mkldnn", "oneDNN in float16", "_is_mkldnn_fp16_supported"),
    *_attributes("torch.ops.onednn", "oneDNN's int8 weights", *INT8_OPS),
]
_TRITON = [
    *_in_code("triton.compiler.compiler", _LAUNCH, "function", "packed_metadata"),
    *_attributes("triton.compiler.compiler.CompiledKernel", _LAUNCH, "run"),
    *_attributes("triton.knobs.runtime", _LAUNCH, "launch_enter_hook"),
    *_in_code(
        "triton.runtime.jit", "one launcher for all sizes",
        "params", "is_constexpr", "do_not_specialize",
    ),
]  # fmt: skip
_TRANSFORMERS = [
    *_attributes("transformers.PreTrainedConfig", _FUSION, "_attn_implementation"),
    *_attributes(_MODELS, _FUSION, "ALL_ATTENTION_FUNCTIONS"),
    *_attributes("transformers.BertModel", _FUSION, MASK_METHOD),
    *_attributes(
        "transformers.models.t5.modeling_t5.T5Attention", _FUSION, "_relative_position_bucket"
    ),
    *_in_code(_MODELS, "the model's own way to checkpoint", "_gradient_checkpointing_func"),
    *_attributes(f"{_MODELS}.PreTrainedModel", "its check for overflow", "_keep_in_fp32_modules"),
    *_attributes(_MIXIN, _STEP, *SEARCH_METHODS, *INPUT_METHODS),
    *_in_code(_GENERATE, _STEP, "_reorder_cache", "_is_user_defined"),
    *_attributes(_MIXIN, "its own search", *LOOP_METHODS),
    *_attributes(_MIXIN, "its report of assisted generation", ASSISTED_SEARCH),
    *_in_code(_GENERATE, "the ids that generate settles", "_pad_token_tensor", "_eos_token_tensor"),
    *_attributes(f"{WHISPER}.WhisperGenerationMixin", _WINDOWS, *WINDOW_METHODS),
    *_attributes(WHISPER, _WINDOWS, *ALIGNMENT_FUNCTIONS),
    *_attributes(f"{WHISPER}.WhisperGenerationMixin", "its short cut to a prompt", NEXT_PROMPT),
    *_in_code(_PROCESSORS, "its own detection of silence", "_no_speech_prob"),
    *_in_code(_PROCESSORS, "its own rules for timestamps", "_detect_timestamp_from_logprob"),
]
TABLE = {private.name: private for private in (*_TORCH, *_TRITON, *_TRANSFORMERS)}
