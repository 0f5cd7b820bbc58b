"""python -m ovl_tf"""

import sys

from ovl_tf.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
