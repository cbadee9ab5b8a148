"""Export a causal model to ONNX, and quantise the export. This needs the extras hf and onnx.

python examples/export_onnx.py distilbert/distilgpt2 exported
lmcheck diff hf:distilbert/distilgpt2 onnx:exported/model.onnx     # the same model
lmcheck run onnx:exported/int8.onnx                                # no longer causal
"""

import argparse
from pathlib import Path

import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic

INPUTS = ["input_ids", "attention_mask", "position_ids"]


class LogitsOnly(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids):
        return self.model(
            input_ids, attention_mask=attention_mask, position_ids=position_ids, use_cache=False
        ).logits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument("folder", type=Path, help="where model.onnx and int8.onnx go")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    model = LogitsOnly(transformers.AutoModelForCausalLM.from_pretrained(options.model)).eval()
    # The example is padded, so that the trace keeps the code that handles padding.
    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    example = (torch.arange(10).reshape(2, 5), mask, (mask.cumsum(1) - 1).clamp(min=0))
    axes = {name: {0: "batch", 1: "length"} for name in [*INPUTS, "logits"]}
    plain, quantised = options.folder / "model.onnx", options.folder / "int8.onnx"
    torch.onnx.export(
        model, example, plain, input_names=INPUTS, output_names=["logits"], dynamic_axes=axes, dynamo=False
    )
    quantize_dynamic(plain, quantised, weight_type=QuantType.QInt8)
    print(f"Wrote {plain} and {quantised}.")


if __name__ == "__main__":
    main()
