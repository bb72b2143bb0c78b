"""Runs and studies as one page, and as Markdown, CSV and LaTeX tables."""
