"""Which problems are raced: a fixed list, a random draw, and a sweep over row counts."""
