import sys

from jax_aclnn._cli import main

sys.exit(main())
