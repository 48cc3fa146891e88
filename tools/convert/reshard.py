"""The same as `mm-rl convert reshard`."""

import sys

from mm_rl.cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["convert", "reshard"]
    main()
