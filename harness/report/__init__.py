"""Markdown, JSON and terminal views of results."""
