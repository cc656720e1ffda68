"""Recovery of the rows and splits of runs stored in formats 1 and 2."""
