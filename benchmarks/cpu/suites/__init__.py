"""Further rows: each module here has a list `ROWS`."""
