import sys

from jax_aclnn._cli import main

if __name__ == "__main__":
    sys.exit(main())
