"""The theory as a book: a ledger of claims, checked derivations, counterexamples and experiments."""
