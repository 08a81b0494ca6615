"""One module per library. All but torch are optional, so each loads its library on first use."""
