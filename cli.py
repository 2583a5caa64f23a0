"""Launch the command line from a checkout."""

from jbench.cli import main

if __name__ == "__main__":
    main()
