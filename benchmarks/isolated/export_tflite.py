# /// script
# dependencies = ["litert-torch>=0.10", "transformers>=5"]
# ///
"""Export a causal language model to .tflite, for passages of one length and with no cache."""

import sys

import litert_torch
import torch
import transformers

repository, tokens, path = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(repository, attn_implementation="eager")
mask = torch.full((1, 1, int(tokens), int(tokens)), -1e9).triu(1)


class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.m = model.float()

    def forward(self, input_ids):
        return self.m(input_ids, attention_mask=mask, use_cache=False).logits


litert_torch.convert(Logits().eval(), (torch.ones(1, int(tokens), dtype=torch.int32),)).export(path)
