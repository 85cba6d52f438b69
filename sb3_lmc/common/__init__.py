"""Errors, argument checks and memory checks. Importing this package loads neither torch nor SB3."""
