"""What is decided on a `Graph`: each call's kernel, each region's primitives, and placement."""
