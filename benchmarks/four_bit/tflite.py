"""A 4-bit .tflite beside ai-edge-quantizer's recipes: python -m benchmarks.four_bit.tflite"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_quantizer import quantizer, recipe_manager
from ai_edge_quantizer.qtyping import QuantGranularity, TFLOperationName
from tabulate import tabulate
from transformers import AutoTokenizer

import calispan
from benchmarks.four_bit import texts
from benchmarks.isolated import run_isolated
from benchmarks.quality import deployed
from benchmarks.targets import pieces
from benchmarks.workloads import cached
from tests.decoders import divergence, predictions

NAME = "distilbert/distilgpt2"
ALGORITHMS = ("min_max_uniform_quantize", "OCTAV")


def ai_edge(model, ids, output, algorithm):
    """In blocks of 32. It does best with 8 bits at both ends, and a head that computes in float."""
    manager = recipe_manager.RecipeManager()
    add = partial(manager.add_dynamic_config, operation_name=TFLOperationName.FULLY_CONNECTED)
    add(".*", num_bits=4, granularity=QuantGranularity.BLOCKWISE_32, algorithm_key=algorithm)
    manager.add_weight_only_config("serving_default", TFLOperationName.FULLY_CONNECTED, 8)
    add(".*", operation_name=TFLOperationName.EMBEDDING_LOOKUP, num_bits=8)
    tool = quantizer.Quantizer(str(model), manager.get_quantization_recipe())
    feeds = {"serving_default": [{"args_0": row} for row in ids]}
    output.write_bytes(
        tool.quantize(tool.calibrate(feeds) if tool.need_calibration else None).quantized_model
    )


def main(folder):
    model = cached(
        "distilgpt2.tflite", partial(run_isolated, "export_tflite.py", NAME, texts.TOKENS)
    )
    (_, ids), *scored = texts.passages(AutoTokenizer.from_pretrained(NAME))
    ids, unseen = np.int32(ids[:, None]), np.vstack([x for _, x in scored])
    tools = {"calispan": partial(calispan.quantize, ids, model, weight_bits=4)}
    tools |= {x: partial(ai_edge, model, ids, algorithm=x) for x in ALGORITHMS}
    wanted, rows, exact = predictions(model, unseen), [], deployed.opened(model)
    for name in sys.argv[1:] or tools:
        try:
            tools[name](path := folder / f"{name}.tflite")
            found = predictions(path, unseen)
        except Exception as error:  # A peer may not take the model, or may write a broken one.
            print(f"{name}: {str(error)[-400:]}", file=sys.stderr)
            continue
        kinds = {"KL, help": slice(texts.SCORED), "KL, licences": slice(texts.SCORED, None)}
        rows.append(
            {"tool": name, **{x: divergence(wanted[y], found[y]) for x, y in kinds.items()}}
        )
        (speed,) = deployed.speeds([exact, deployed.opened(path)], [ids[0]])
        rows[-1] |= {"MB": path.stat().st_size / 1e6, "speed": speed}
        rows[-1]["pieces"] = f"{pieces(path)} (float: {pieces(model)})"
        print(json.dumps(rows[-1]), flush=True)
    print(tabulate(rows, "keys", "github", floatfmt=".3g"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
