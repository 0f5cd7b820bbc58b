version = "0.1.0"
"""The release of ovl_tf, which is also `ovl_tf.__version__`.

>>> ovl.version == ovl.__version__
True
"""
