"""Run .tflite and .circle models on LiteRT, with XNNPACK."""
