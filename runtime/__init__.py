"""Loads artifacts and calls them. Needs NumPy and IREE's runtime, and no compiler. Private."""
