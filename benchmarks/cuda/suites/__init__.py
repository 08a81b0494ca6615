"""Further rows: each module here has a dictionary `ROWS`."""
