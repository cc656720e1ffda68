"""Training one trial, with Lightning's Trainer or with the packed loop."""
