"""Charges recorded events to layers and phases. No torch."""
