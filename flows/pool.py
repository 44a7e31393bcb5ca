"""`python -m flows.pool`, which `make pool` runs."""

from flows.runtime.pool import main

if __name__ == "__main__":
    main()
