""".tflite and .circle models, which run on LiteRT with XNNPACK."""
