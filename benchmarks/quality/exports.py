"""The transformers that are measured, as ONNX files."""

from functools import partial

from benchmarks.isolated import run_isolated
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
    export = partial(run_isolated, "export.py", *MODELS[name], TOKENS, PIXELS)
    return cached(f"exported-{name}.onnx", export)
