"""`python -m jax_ema` is `jax-ema`."""

from jax_ema._cli import main

if __name__ == "__main__":
    main()
