"""A lease's life, from the request to the teardown. Only state.py changes the ledger."""
