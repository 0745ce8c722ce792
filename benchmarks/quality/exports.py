"""Export a transformer to ONNX with PyTorch, at batch 1 and with fixed shapes."""

from functools import partial

from benchmarks.workloads import cached

TOKENS, PIXELS = 64, 112
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
    ),
    "dinov2": ("facebook/dinov2-small", "AutoModel"),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
}


def exported(name):
    return cached(f"exported-{name}.onnx", partial(_export, name))


def _export(name, path):
    import torch
    import transformers

    repository, kind = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository, attn_implementation="eager")
    model.config.use_cache = False
    if name == "dinov2":
        inputs = {"pixel_values": torch.zeros(1, 3, PIXELS, PIXELS)}
    else:
        mask = (torch.arange(TOKENS) < TOKENS // 2).long()[None]  # Or tracing would drop it.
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
