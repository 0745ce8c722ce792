"""Rules that turn a Graph and its statistics into decisions. They hold for every format."""
