"""Calling conventions. Each kind owns its reference, its inputs, its budget and its known mistakes."""
