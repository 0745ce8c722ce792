"""LiteRT runs an LSTM or RNN with int8 weights on float tensors, which it rounds at each step."""

from typing import Any

import numpy as np

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Type, constant_value, operator_name
from calispan.tasks.schemes.scheme import WEIGHTS_8

_LSTM_WEIGHTS = (*range(1, 12), 16)
_WEIGHTS = {
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), _LSTM_WEIGHTS),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"), (1, 2)),
}


def quantize_cell(editor: GraphEditor, operator: Any) -> bool:
    """Returns whether it has such a form."""
    places = _WEIGHTS.get(operator_name(editor.tree, operator), ())
    tensors = {
        position: editor.graph.tensors[index]
        for position, index in enumerate(operator.inputs)
        if position in places and index >= 0
    }
    found = {position: constant_value(editor.tree, tensor) for position, tensor in tensors.items()}
    weights = {x: v for x, v in found.items() if v is not None and tensors[x].type == Type.FLOAT32}
    if not weights or len(weights) < len(found) or operator.builtinOptions is None:
        return False
    for position, values in weights.items():
        stored = WEIGHTS_8.round_weights(values, None)
        operator.inputs[position] = editor.constant(np.asarray(stored.integers), np.int8)
        editor.set_scales(operator.inputs[position], stored.scales)
    operator.builtinOptions.asymmetricQuantizeInputs = True
    return True
