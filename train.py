"""accelerate launch train.py [--config NAME|PATH] [key=value ...]; --help lists both."""

import sys

from digits.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
