import sys

from ring_jax.cli.main import main

sys.exit(main())
