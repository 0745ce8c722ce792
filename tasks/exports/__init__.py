"""Ranges in the formats that quantizers load, one module each."""
