"""A step of a built-in model: the programs of its pieces, their traces, and their assembly."""
