"""The report: its file format, its tables and what can be concluded from them. No torch."""
