"""Ways to look at a report. No torch."""
