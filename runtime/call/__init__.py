"""A call's arguments and their checks, and what the call reports."""
