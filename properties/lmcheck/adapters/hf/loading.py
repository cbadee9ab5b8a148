"""A pretrained model, by name or from a folder. No code from the checkpoint is ever run."""

from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from lmcheck.adapters.bridges import torch_device
from lmcheck.adapters.hf.members import wrap
from lmcheck.core.errors import UsageError, one_line


def pretrained(name: str, device: str) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not name or (name.startswith((".", "/", "~")) and not Path(name, "config.json").is_file()):
        raise UsageError(
            f"There is no config.json in the folder {name!r}. Give a folder that save_pretrained wrote."
        )
    config = _loaded(transformers.AutoConfig, name)
    model, found = _loaded(auto_class(config), name, dtype="auto", output_loading_info=True)
    if found["missing_keys"]:
        raise UsageError(
            f"{name} has no weights for {min(found['missing_keys'])}. Give a checkpoint with a language-model head."
        )
    try:
        tokenizer = _loaded(transformers.AutoTokenizer, name)
    except UsageError:
        tokenizer = None
    # A folder with no tokenizer files can still yield an empty tokenizer.
    usable = tokenizer is not None and len(tokenizer) > len(tokenizer.all_special_ids)
    return wrap(model.to(torch_device(device)), tokenizer if usable else None)


def auto_class(config: Any) -> Any:
    family, saved_as = config.model_type, set(config.architectures or ())
    if getattr(config, "is_encoder_decoder", False):
        raise UsageError(f"{family} is an encoder-decoder. lmcheck checks causal and masked models only.")
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family)
    if family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not (
        causal in saved_as or getattr(config, "is_decoder", False)
    ):
        return transformers.AutoModelForMaskedLM
    if causal is None:
        raise UsageError(f"{family} has no causal or masked language-model head. lmcheck checks only those.")
    return transformers.AutoModelForCausalLM


def _loaded(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(
                f"{name} needs code from its repository, which lmcheck never runs. Load it yourself, "
                "and pass the object to lmcheck.check."
            ) from None
        raise UsageError(
            f"Cannot load {name} ({one_line(error)}). Check the name and the network, or give a local folder."
        ) from None
