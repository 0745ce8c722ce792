"""Decoders with random weights, in the forms that people export, and text for them."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from onnx import TensorProto, helper, numpy_helper
from scipy.special import log_softmax

from tests.model_builder import ModelBuilder

WORDS, HEAD = 96, 32


def write_text(name="text.txt", count=48, seed=0, words=WORDS, lengths=(20, 33)):
    """With a tokenizer.json beside it. Gives the ids. Some words are far commoner than others."""
    vocabulary = {f"w{i}": i for i in range(words)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    Path(name).with_name("tokenizer.json").write_text(json.dumps(tokenizer))
    Path(name).with_name("tokenizer_config.json").write_text('{"pad_token": "w0"}')
    random, shares = np.random.default_rng(seed), 1 / np.arange(2, words + 2)
    rows = [
        random.choice(words, random.integers(*lengths), p=shares / shares.sum())
        for _ in range(count)
    ]
    Path(name).write_text("".join(" ".join(f"w{i}" for i in row) + "\n" for row in rows))
    return rows


class _Weights:
    """With `apart`, they go to that file as they are made."""

    def __init__(self, apart):
        self.apart, self.stored, self.random = apart, {}, np.random.default_rng(0)

    def add(self, name, make):
        if name not in self.stored:
            values = np.asarray(make())
            tensor = numpy_helper.from_array(values, name)
            if self.apart and values.ndim == 2:
                with self.apart.open("ab") as file:
                    place = file.tell(), file.write(values)
                onnx.external_data_helper.set_external_data(tensor, self.apart.name, *place)
                tensor.ClearField("raw_data")
                tensor = TensorProto.FromString(tensor.SerializeToString())  # Frees the values.
            self.stored[name] = tensor
        return name

    def matrix(self, name, shape, size):
        return self.add(name, lambda: self.random.standard_normal(shape, "f4") * np.float32(size))


def _nodes(weights, layers, width, hidden, words, head, loud, uses_cache=True):
    nodes = []

    def op(kind, name, *inputs, **attributes):
        given = [x if isinstance(x, str) else constant(x) for x in inputs]
        nodes.append(helper.make_node(kind, given, [name], f"node/{name}", **attributes))
        return name

    def constant(values):
        dtype = np.float32 if isinstance(values, float) else np.int64
        return weights.add(f"constant {values}", lambda: np.array(values, dtype))

    def dense(name, x, inputs, outputs, size=1):
        size *= loud.get(name, 1) / inputs**0.5
        return op("MatMul", name, x, weights.matrix(f"{name}.weight", (inputs, outputs), size))

    def norm(name, x):
        gains = weights.add("gains", lambda: weights.random.lognormal(0, 0.4, width).astype("f4"))
        return op("LayerNormalization", name, x, gains)

    def heads(name, x, size=1):
        split = op("Reshape", f"{name}.split", dense(name, x, width, width, size), [0, 0, -1, HEAD])
        return op("Transpose", f"{name}.heads", split, perm=[0, 2, 1, 3])

    x = op("Gather", "embedded", table := weights.matrix("table", (words, width), 0.5), "input_ids")
    # As in an export, a table that is no embedding gives each layer its positions.
    waves = weights.add(
        "waves", lambda: np.cos(np.outer(range(256), 0.8 ** np.arange(HEAD)), dtype="f4")
    )
    turns = op("Unsqueeze", "turns", op("Gather", "angles", waves, "position_ids"), [1])
    places = op("Unsqueeze", "places", op("CumSum", "counts", "attention_mask", 1), [1, 2])
    later = op(
        "Greater",
        "later",
        op("Sub", "keys", places, 1),
        op("Unsqueeze", "own", "position_ids", [1, 3]),
    )
    mask = op("Where", "mask", later, -1e9, 0.0)
    for n in range(layers):
        normed, share, cached = norm(f"{n}.norm", x), (2 * layers) ** -0.5, []
        query = op("Mul", f"{n}.turned", heads(f"{n}.query", normed, HEAD**-0.5), turns)
        for side in ("key", "value"):
            past = [f"past_key_values.{n}.{side}"] * uses_cache
            cached.append(
                op("Concat", f"present.{n}.{side}", *past, heads(f"{n}.{side}", normed), axis=2)
            )
        scores = op(
            "MatMul",
            f"{n}.scores",
            query,
            op("Transpose", f"{n}.keys", cached[0], perm=[0, 1, 3, 2]),
        )
        shares = op("Softmax", f"{n}.shares", op("Add", f"{n}.masked", scores, mask))
        mixed = op(
            "Transpose",
            f"{n}.rows",
            op("MatMul", f"{n}.mixed", shares, cached[1]),
            perm=[0, 2, 1, 3],
        )
        joined = op("Reshape", f"{n}.joined", mixed, [0, 0, -1])
        x = op("Add", f"{n}.middle", x, dense(f"{n}.out", joined, width, width, share))
        normed = norm(f"{n}.norm2", x)
        gate = op("Relu", f"{n}.open", dense(f"{n}.gate", normed, width, hidden))
        gated = op("Mul", f"{n}.gated", gate, dense(f"{n}.up", normed, width, hidden))
        x = op("Add", f"{n}.sum", x, dense(f"{n}.down", gated, hidden, width, share))
    x = op("Mul", "last", norm("norm", x), 2 / width**0.5)
    if head == "tied":
        op("MatMul", "logits", x, op("Transpose", "head", table))
    elif head == "copied":
        op(
            "MatMul",
            "logits",
            x,
            weights.add("head", lambda: numpy_helper.to_array(weights.stored[table]).T),
        )
    else:
        op("MatMul", "logits", x, weights.matrix("head", (width, words), 0.5))
    return nodes


def onnx_decoder(
    name="m.onnx",
    layers=2,
    width=64,
    hidden=96,
    words=WORDS,
    head="tied",
    merged=False,
    apart=False,
    loud=(),
):
    """`head` is "tied", "copied" or "own". `loud` scales some layers' weights, by their names."""
    path = Path(name)
    weights = _Weights(apart and path.with_suffix(".data"))
    sizes = weights, layers, width, hidden, words, head, dict(loud)
    sides = [f"{n}.{side}" for n in range(layers) for side in ("key", "value")]

    def value(name, *shape, kind=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, kind, shape)

    lengths = {"input_ids": "new", "attention_mask": "all", "position_ids": "new"}
    inputs = [value(x, "batch", y, kind=TensorProto.INT64) for x, y in lengths.items()]
    inputs += [value(f"past_key_values.{x}", "batch", width // HEAD, "past", HEAD) for x in sides]
    outputs = [value("logits", "batch", "new", words)]
    outputs += [value(f"present.{x}", "batch", width // HEAD, "all", HEAD) for x in sides]
    nodes = _nodes(*sizes)
    if merged:
        both = {"then_branch": nodes, "else_branch": _nodes(*sizes, uses_cache=False)}
        branches = {x: helper.make_graph(y, x, [], outputs) for x, y in both.items()}
        nodes = [
            helper.make_node("If", ["use_cache_branch"], [x.name for x in outputs], **branches)
        ]
        inputs.append(value("use_cache_branch", 1, kind=TensorProto.BOOL))
    graph = helper.make_graph(nodes, "decoder", inputs, outputs, weights.stored.values())
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path
    )
    return path


def tflite_decoder(
    name="m.tflite", layers=2, width=64, hidden=96, words=WORDS, tokens=32, lookup="GATHER"
):
    """With one head, no cache and a fixed length. Its embedding and its head are tied."""
    model, random = ModelBuilder(), np.random.default_rng(0)
    table = model.constant(random.normal(0, 0.5, (words, width)))

    def dense(x, outputs, size=1, weights=None):
        inputs = model.shape(x)[-1]
        weights = weights or model.constant(random.normal(0, size / inputs**0.5, (outputs, inputs)))
        options = schema.FullyConnectedOptionsT(keepNumDims=True)
        return model.op("FULLY_CONNECTED", [x, weights, -1], (1, tokens, outputs), options)

    def norm(x, size=1):
        axis, options = model.constant([2], "int32"), schema.ReducerOptionsT(True)
        power = model.op("MEAN", [model.op("MUL", [x, x]), axis], (1, tokens, 1), options)
        gains = model.constant(size * random.lognormal(0, 0.4, width))
        return model.op("MUL", [model.op("MUL", [x, model.op("RSQRT", [power])]), gains])

    def product(x, y, columns, turned):
        return model.op(
            "BATCH_MATMUL", [x, y], (1, tokens, columns), schema.BatchMatMulOptionsT(adjY=turned)
        )

    ids = model.input((1, tokens), "int32", "input_ids")
    if lookup == "GATHER":
        x = model.op(lookup, [table, ids], (1, tokens, width), schema.GatherOptionsT())
    else:
        flat = model.op(
            "RESHAPE", [ids, model.constant([tokens], "int32")], (tokens,), dtype="int32"
        )
        rows = model.op(lookup, [flat, table], (tokens, width))
        x = model.op(
            "RESHAPE", [rows, model.constant([1, tokens, width], "int32")], (1, tokens, width)
        )
    mask = model.constant(np.triu(np.full((1, tokens, tokens), -1e9), 1))
    for _ in range(layers):
        normed = norm(x)
        scores = product(dense(normed, width, width**-0.5), dense(normed, width), tokens, True)
        mixed = product(
            model.softmax(model.op("ADD", [scores, mask])), dense(normed, width), width, False
        )
        x = model.op("ADD", [x, dense(mixed, width, 0.5)])
        x = model.op("ADD", [x, dense(model.op("TANH", [dense(norm(x), hidden)]), width, 0.5)])
    return model.save(Path(name), [dense(norm(x, 2 / width**0.5), words, weights=table)])


def predictions(path, rows, steps=lambda count: [count], threads=1):
    """Logarithms of probabilities for each row of ids, which is fed up to each of its `steps`."""
    if Path(path).suffix == ".tflite":
        run = Interpreter(str(path)).get_signature_runner()
        (name,) = run.get_input_details()
        return [log_softmax(*run(**{name: np.int32([x])}).values(), -1)[0] for x in rows]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options)
    return [log_softmax(np.vstack(list(stepped(session, x, steps(len(x))))), -1) for x in rows]


def stepped(session, ids, stops, head_size=HEAD):
    """The logits of each step, with the cache in use."""
    specs, start = {x.name: x.shape for x in session.get_inputs()}, 0
    cache = {
        name: np.zeros((1, shape[1], 0, shape[3] if isinstance(shape[3], int) else head_size), "f4")
        for name, shape in specs.items()
        if name.startswith("past")
    }
    for stop in stops:
        feed = {"input_ids": [ids[start:stop]], "attention_mask": [[1] * stop]}
        feed |= {"position_ids": [range(start, stop)], "use_cache_branch": [start > 0]}
        feed = {name: np.array(values) for name, values in feed.items() if name in specs}
        logits, *presents = session.run(None, feed | cache)
        start, cache = stop, dict(zip(cache, presents, strict=False))
        yield logits[0]


def divergence(wanted, found):
    wanted, found = np.vstack(wanted), np.vstack(found)
    return float(np.mean(np.sum(np.exp(wanted) * (wanted - found), axis=1)))
