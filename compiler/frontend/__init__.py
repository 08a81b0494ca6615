"""From a spec or a Python function to a `Graph`."""
