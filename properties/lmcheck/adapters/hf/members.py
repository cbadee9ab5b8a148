"""A transformers model with the members of lm or masked_lm. Each member takes the library's own path."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

from lmcheck.adapters.bridges import torch_to_numpy
from lmcheck.core.errors import UsageError

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
#: Their mask covers the new ids alone, since their cache has no length.
_RECURRENT = ("mamba", "mamba2", "falcon_mamba")
_COSTLY_PARAMETERS = 5_000_000


class _Wrapped:
    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        self.model, self.tokenizer, self.config = model, tokenizer, model.config.get_text_config()
        self.dtype, self.device = str(model.dtype).removeprefix("torch."), model.device
        self.takes = inspect.signature(model.forward).parameters
        self.unsupported: dict[str, str] = {}
        head = model.get_output_embeddings()
        self.vocab_size = getattr(head, "out_features", None) or self.config.vocab_size
        self.pad = getattr(self.config, "pad_token_id", None)
        self.costly = model.num_parameters() > _COSTLY_PARAMETERS
        # RoBERTa and its kin count positions from just after the pad id.
        tables: list[Any] = [getattr(module, "position_embeddings", None) for module in model.modules()]
        self.first_position = max(
            (t.padding_idx + 1 for t in tables if getattr(t, "padding_idx", None) is not None), default=0
        )
        limits = (getattr(self.config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        self.max_length = next((n for n in limits if n and n > 0), 300) - self.first_position
        # Left padding shifts the positions of a model that takes none and does not count them from the mask.
        self.places_pads = "position_ids" in self.takes or self.config.model_type in ("bloom", *_RECURRENT)
        self.padding = "both" if self.places_pads else "right"

    def logits(self, ids: Any) -> Any:
        return torch_to_numpy(self.forward(ids[None]).logits[0])

    def batch_logits(self, ids: Any, mask: Any) -> Any:
        return torch_to_numpy(self.forward(ids, mask).logits)

    def decode(self, ids: list[int]) -> Any:
        return self.tokenizer and self.tokenizer.decode(ids)

    def with_dtype(self, name: str) -> Self:
        return type(self)(copy.deepcopy(self.model).to(getattr(torch, name)), self.tokenizer)

    def forward(self, ids: Any, mask: Any = None, seen: int = 0, **inputs: Any) -> Any:
        """`mask` covers the `seen` ids of the cache too."""
        count, plain = ids.shape[1], "use_cache" in self.takes and "use_cache" not in inputs
        if "position_ids" in self.takes and (mask is not None or self.first_position):
            real = np.ones((len(ids), seen + count), int) if mask is None else mask
            inputs["position_ids"] = self.tensor(
                np.maximum(real.cumsum(-1) - 1, 0)[:, -count:] + self.first_position
            )
        if mask is not None:
            inputs["attention_mask"] = self.tensor(
                mask[:, -count:] if self.config.model_type in _RECURRENT else mask
            )
        with self.evaluating():
            return self.model(input_ids=self.tensor(ids), **inputs, **({"use_cache": False} if plain else {}))

    def tensor(self, values: Any) -> Any:
        return torch.tensor(np.asarray(values), device=self.device)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The caller's model is left in the mode that it was in."""
        training = [module for module in self.model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    def lacks(self, reason: str, *members: str) -> None:
        for member in members:
            setattr(self, member, None)
            self.unsupported.setdefault(member, reason)


class MaskedModel(_Wrapped):
    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        super().__init__(model, tokenizer)
        self.mask_id = getattr(tokenizer, "mask_token_id", None) or self.vocab_size - 1
        self.unsupported["pseudo_log_likelihood"] = (
            "transformers computes no pseudo-log-likelihood of its own"
        )


class CausalModel(_Wrapped):
    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        super().__init__(model, tokenizer)
        config = self.config
        self.bos, self.eos = (self._special(name) for name in ("bos_token_id", "eos_token_id"))
        self.unsupported["log_prob"] = "transformers scores no whole strings; its loss is checked instead"
        self.cache_name = next((name for name in _CACHE_NAMES if name in self.takes), "")
        if not self.cache_name:
            self.lacks("this architecture keeps no cache", "extend", "batch_extend")
        if not self.places_pads:
            self.lacks(
                "this architecture takes no position ids, so pads in its cache shift positions",
                "batch_extend",
            )
        if self.first_position or not model.can_generate():
            self.lacks(
                "generate() does not give this architecture the positions of its forward pass",
                "generate_scores",
                "sample",
            )
        layers = set(getattr(config, "layer_types", None) or ())
        windows = (
            getattr(config, name, None) for name in ("sliding_window", "window_size", "attention_chunk_size")
        )
        self.attention_window = next((size for size in windows if isinstance(size, int) and size > 0), None)
        if self.attention_window and (layers == {"sliding_attention"} or config.model_type == "mistral"):
            self.receptive_field = config.num_hidden_layers * (self.attention_window - 1) + 1

    def extend(self, state: Any, ids: Any) -> Any:
        cache, seen = state or (None, 0)
        output = self.forward(ids[None], seen=seen, **self._caching(cache))
        return torch_to_numpy(output.logits[0]), (output[self.cache_name], seen + len(ids))

    def batch_extend(self, state: Any, ids: Any, mask: Any) -> Any:
        cache, whole = (None, mask) if state is None else (state[0], np.hstack([state[1], mask]))
        output = self.forward(ids, whole, **self._caching(cache))
        return torch_to_numpy(output.logits), (output[self.cache_name], whole)

    def loss(self, ids: Any, mask: Any) -> float:
        labels = np.where(mask == 1, ids, -100)
        # The decoder of an encoder-decoder family, such as BART, expects its labels shifted already.
        if self.config.model_type in (
            *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
            "trocr",
            "whisper",
        ):
            labels = np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=-100)
        plain = {"output_router_logits": False} if getattr(self.config, "output_router_logits", False) else {}
        return float(self.forward(ids, mask, labels=self.tensor(labels), **plain).loss)

    def generate_scores(self, prompt: Any, forced: Any) -> Any:
        rows: list[Any] = []

        def force(_: Any, scores: Any) -> Any:
            rows.append(torch_to_numpy(scores[0].clone()))
            return torch.where(
                torch.arange(scores.shape[-1], device=self.device) == forced[len(rows) - 1], 0.0, -torch.inf
            )[None]

        self._generate(
            prompt, max_new_tokens=len(forced), logits_processor=transformers.LogitsProcessorList([force])
        )
        return np.array(rows)

    def sample(self, ids: Any, n: int, seed: int, temperature: float = 1.0) -> Any:
        """n draws from the scores that generate() samples from, which come after its processors."""
        (scores,) = self._generate(ids, max_new_tokens=1, temperature=temperature, output_scores=True).scores
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch_to_numpy(
            torch.multinomial(scores[0].softmax(-1), n, replacement=True, generator=generator)
        )

    def _caching(self, cache: Any) -> dict[str, Any]:
        return {"use_cache": True} | ({} if cache is None else {self.cache_name: cache})

    def _generate(self, ids: Any, **settings: Any) -> Any:
        """Plain sampling: the checkpoint's own penalties, cuts and stop ids are set aside for the call."""
        prompt, own = self.tensor(ids[None]), self.model.generation_config
        self.model.generation_config = transformers.GenerationConfig()
        try:
            with (
                self.evaluating(),
                torch.random.fork_rng([self.device] if self.device.type == "cuda" else []),
            ):
                mask = torch.ones_like(prompt)
                return self.model.generate(
                    prompt,
                    attention_mask=mask,
                    do_sample=True,
                    top_k=0,
                    return_dict_in_generate=True,
                    **settings,
                )
        finally:
            self.model.generation_config = own

    def _special(self, name: str) -> int | None:
        sources = (self.config, getattr(self.model, "generation_config", None), self.tokenizer)
        ids = [i for source in sources for i in np.array(getattr(source, name, None)).flat if i is not None]
        return next((int(i) for i in ids if 0 <= i < self.vocab_size), None)


def wrap(model: Any, tokenizer: Any = None) -> CausalModel | MaskedModel:
    names = {cls.__name__ for cls in type(model).__mro__}
    if getattr(model.config, "is_encoder_decoder", False):
        raise UsageError(
            f"{type(model).__name__} is an encoder-decoder. lmcheck checks causal and masked models only."
        )
    if names & set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()):
        return CausalModel(model, tokenizer)
    if names & set(modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.values()):
        return MaskedModel(model, tokenizer)
    if model.can_generate():
        return CausalModel(model, tokenizer)
    raise UsageError(
        f"{type(model).__name__} has no language-model head. Load it with AutoModelForCausalLM or AutoModelForMaskedLM."
    )
