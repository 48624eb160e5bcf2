"""Options: declared once, parsed, and merged from arguments, the environment and files."""
