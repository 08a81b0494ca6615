"""The cases of the ops that only engines' adapters call."""
