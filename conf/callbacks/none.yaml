# No callbacks.
