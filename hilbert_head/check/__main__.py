import sys

from hilbert_head.check import main

sys.exit(main())
