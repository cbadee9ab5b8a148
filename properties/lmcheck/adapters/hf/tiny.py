"""A small random model of any architecture, with no download."""

import inspect
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from lmcheck.adapters.bridges import torch_device
from lmcheck.adapters.hf.loading import auto_class
from lmcheck.adapters.hf.members import wrap
from lmcheck.core.errors import UsageError, one_line, unknown

_MOST_PARAMETERS = 5_000_000
#: Each size, under the names that configurations give it.
_SIZES = {
    "vocab_size vocab_size_per_layer_input": 99,
    "hidden_size d_model n_embd dim emb_dim word_embed_proj_dim embedding_size lru_width attention_hidden_size": 32,
    "intermediate_size ffn_dim d_ff dff n_inner hidden_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size": 48,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp": 24,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": 2,
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads": 4,
    "num_key_value_heads num_experts_per_tok moe_topk": 2,
    "num_local_experts num_experts n_routed_experts rotary_dim": 4,
    "head_dim sliding_window window_size state_size chunk_size query_pre_attn_scalar": 8,
    "max_position_embeddings n_positions max_seq_len context_length": 136,
    "pad_token_id": 0,
    "bos_token_id cls_token_id decoder_start_token_id n_group topk_group n_groups first_k_dense_replace": 1,
    "eos_token_id sep_token_id forced_eos_token_id": 2,
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
_QUIRKS: dict[str, dict[str, Any]] = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "mamba2": {"num_heads": 8},
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "qwen3_next": {"num_hidden_layers": 4},
}


def tiny(architecture: str, device: str) -> Any:
    transformers.logging.set_verbosity_error()
    causal, masked = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )
    if architecture not in transformers.CONFIG_MAPPING:
        raise unknown(
            "architecture",
            architecture,
            [*causal, *masked],
            "Use a model_type of transformers, such as llama.",
        )
    try:
        config = _shrunk(architecture, decoder_alone=architecture in causal)
        loader = auto_class(config)
        with torch.device("meta"):
            if loader.from_config(config).num_parameters() > _MOST_PARAMETERS:
                raise ValueError("its sizes go by names that lmcheck does not know")
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            model = loader.from_config(config, dtype=torch.float32).eval()
            _redraw(model)
        with torch.no_grad():
            model(input_ids=torch.tensor([[3, 4, 5]]))
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"Cannot make a tiny {architecture} ({one_line(error)}). Save a small one, and use hf:FOLDER."
        ) from None
    wrapped = wrap(model.to(torch_device(device)))
    wrapped.max_length = min(wrapped.max_length, 136)
    return wrapped


def _shrunk(architecture: str, *, decoder_alone: bool) -> Any:
    config_class = transformers.CONFIG_MAPPING[architecture]
    names = inspect.signature(config_class).parameters.keys()
    sizes: dict[str, Any] = {
        name: size for group, size in _SIZES.items() for name in group.split() if name in names
    }
    if decoder_alone and getattr(config_class(), "is_encoder_decoder", False):
        sizes |= {"is_encoder_decoder": False, "is_decoder": True}
    return config_class(**sizes | _QUIRKS.get(architecture, {}))


def _redraw(model: Any) -> None:
    """Default weights are so small that a wrong position moves scores by 0.001 nats. Fixed tables stay as they are."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    stored_transposed = {id(m.weight) for m in model.modules() if type(m).__name__ == "Conv1D"}
    with torch.no_grad():
        for tensor in model.parameters():
            if not tensor.requires_grad:
                continue
            if tensor.ndim == 1:
                tensor.add_(0.2 * torch.randn_like(tensor))
            else:
                fan_in = tensor.shape[0 if id(tensor) in stored_transposed else -1]
                tensor.normal_(0, 0.4 if id(tensor) in tables else fan_in**-0.5)
