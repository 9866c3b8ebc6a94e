"""A node's supervisor process, and its worker processes."""
