"""The catalogue of known mistakes. It names a failure's likely cause, and it proves that the laws can fail."""
