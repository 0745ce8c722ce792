"""Say why a quantized model is hardly smaller than its float model."""

_HARDLY_SMALLER, _WORTH_SAYING = 0.5, 0.1
_FLOAT32_BYTES, _FEWEST_BYTES_IF_PLAIN = 4, 3.5


def why_so_large(size: int, float_size: int, weights: int, integer_share: float | None) -> str:
    """A sentence, or "" if it has at most half the size. `weights` is their number."""
    if size <= _HARDLY_SMALLER * float_size:
        return ""
    in_float = round(weights * (1 - (integer_share or 0)))
    rest, reasons = size - weights - in_float * (_FLOAT32_BYTES - 1), []
    if float_size < weights * _FEWEST_BYTES_IF_PLAIN:
        reasons.append(
            f"the float model takes only {float_size / weights:.1f} bytes for each weight, "
            "as float16 or sparse storage does"
        )
    if in_float * _FLOAT32_BYTES > _WORTH_SAYING * size:
        reasons.append(f"{in_float / weights:.0%} of the weights stay in float")
    if rest > _WORTH_SAYING * size or not reasons:
        reasons.append(f"{max(0, rest) / size:.0%} of the file is the graph and its scales")
    return f"It is hardly smaller, since {', and '.join(reasons)}."
