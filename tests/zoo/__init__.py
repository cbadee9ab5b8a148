"""Right and wrong implementations of every kind, written without sight of the laws."""
