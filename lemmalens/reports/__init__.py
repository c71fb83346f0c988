"""A report as data, and its HTML, Markdown and JSON forms."""
