"""Compose validated job configs from overrides, and build objects from config sections."""
