"""Run a study: ``python train.py --config configs/demo.yaml``. The same as ``medpriv train``."""

import sys

from medpriv.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
