"""Leaderboards, HTML reports, figures and tables."""
