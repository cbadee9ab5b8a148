"""The laws. Each is a short function from a subject and plain data to a comparison."""
