"""Processes, files, message framing and polling: plumbing that several packages need."""
