"""The policy of `quantize`: which models to try, and which to keep. It runs none itself."""
