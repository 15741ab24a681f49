"""Find the moment of a video that a sentence describes, learned without timestamps.

Names are imported on first use, so that commands that do not need torch never import it.
"""

import lazy_loader

__version__ = "0.1.0"

# The public names are listed in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
