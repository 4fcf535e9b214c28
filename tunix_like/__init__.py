"""Fast post-training of language models in JAX.

Names are imported when they are first used, so that the command line starts without loading JAX.
"""

import lazy_loader

from tunix_like.devices import environment

environment.set_defaults()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
