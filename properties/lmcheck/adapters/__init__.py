"""Other libraries, made into subjects. No other package names torch, jax or transformers."""
