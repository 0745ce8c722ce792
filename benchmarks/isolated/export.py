# /// script
# dependencies = ["onnx", "torch==2.13.*", "transformers>=5"]
# ///
"""Export a transformer to ONNX, at batch 1 and with fixed shapes."""

import sys

import torch
import transformers

repository, kind, tokens, pixels, path = sys.argv[1:]
model = getattr(transformers, kind).from_pretrained(repository, attn_implementation="eager")
model.config.use_cache = False
if model.main_input_name == "pixel_values":
    inputs = {"pixel_values": torch.zeros(1, 3, int(pixels), int(pixels))}
else:
    mask = (torch.arange(int(tokens)) < int(tokens) // 2).long()[None]  # Or tracing would drop it.
    inputs = {"input_ids": torch.ones_like(mask), "attention_mask": mask}


class FirstOutput(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.m = model

    def forward(self, *values):
        return self.m(**dict(zip(inputs, values, strict=True)))[0]


names = {"input_names": list(inputs), "output_names": ["output"]}
example = tuple(inputs.values())
torch.onnx.export(FirstOutput().eval(), example, path, dynamo=False, opset_version=17, **names)
