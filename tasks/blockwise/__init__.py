"""The arithmetic of quantizing block by block: statistics, rounding and the choice of bits."""
