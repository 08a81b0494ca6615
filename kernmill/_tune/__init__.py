"""`kernmill tune`: the search among a kernel's choices, and the inputs that it times."""
