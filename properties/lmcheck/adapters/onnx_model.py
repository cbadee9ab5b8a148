"""An exported causal model, run by ONNX Runtime."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from lmcheck.core.errors import UsageError, one_line

_INPUTS = ("input_ids", "attention_mask", "position_ids")
_INTEGERS = {
    "tensor(int64)": np.int64,
    "tensor(int32)": np.int32,
    "tensor(float)": np.float32,
    "tensor(bool)": bool,
}


class OnnxModel:
    """A graph with `input_ids`, optionally `attention_mask` and `position_ids`, and logits [B, T, V].

    A graph does not state its longest input, so that is read from the metadata key "max_length", or is 64.
    """

    def __init__(self, path: str, device: str) -> None:
        if not Path(path).is_file():
            raise UsageError(f"There is no file {path}. Check the path.")
        if device != "cpu":
            raise UsageError(f"onnx: targets run on the CPU only. Leave out --device {device}.")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        try:
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise UsageError(
                f"{path} is not a usable ONNX model ({one_line(error)}). Export it again."
            ) from None
        self.inputs = {each.name: each for each in self.session.get_inputs()}
        outputs = [each.name for each in self.session.get_outputs()]
        self.result = "logits" if "logits" in outputs else outputs[0]
        self.max_length = int(self.session.get_modelmeta().custom_metadata_map.get("max_length", 64))
        self.vocab_size = self._validate(path)

        single = isinstance(self.inputs["input_ids"].shape[0], int)
        if single or "attention_mask" not in self.inputs:
            self.batch_logits = None  # type: ignore[assignment]
            self.unsupported = {
                "batch_logits": "the graph needs an attention_mask input and a dynamic batch axis"
            }
        # Without positions as an input, left padding would shift them.
        self.padding = "both" if "position_ids" in self.inputs else "right"

    def logits(self, ids: Any) -> Any:
        return self._run(ids[None], np.ones_like(ids)[None])[0]

    def batch_logits(self, ids: Any, mask: Any) -> Any:
        return self._run(ids, mask)

    def _run(self, ids: Any, mask: Any) -> Any:
        values = dict(zip(_INPUTS, (ids, mask, np.maximum(mask.cumsum(-1) - 1, 0)), strict=True))
        feed = {name: values[name].astype(_INTEGERS[spec.type]) for name, spec in self.inputs.items()}
        return self.session.run([self.result], feed)[0]

    def _validate(self, path: str) -> int:
        others = [name for name in self.inputs if name not in _INPUTS]
        if others or "input_ids" not in self.inputs:
            raise UsageError(
                f"{path} takes {', '.join(others[:4] or self.inputs)}. Export it with input_ids and, optionally, "
                "attention_mask and position_ids, and with no cache."
            )
        shape = self.inputs["input_ids"].shape
        if len(shape) != 2 or isinstance(shape[1], int):
            raise UsageError(
                f"{path} takes input_ids of shape {shape}. Export it as [batch, length], with a dynamic length."
            )
        try:
            _, _, size = self._run(np.zeros((1, 2), int), np.ones((1, 2), int)).shape
        except Exception as error:
            raise UsageError(
                f"{path} does not give logits [B, T, V] for two ids ({one_line(error)})."
            ) from None
        return int(size)
