"""The stored format: an artifact's archive, and its manifest."""
