"""One table of cases, and the means to prove it on any target."""
