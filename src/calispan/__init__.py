"""Fast, parallel calibration of neural networks for int8.

The names here are the public API. Each is imported on first use, so that starting is instant.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
