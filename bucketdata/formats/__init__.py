"""The built-in formats, each with its transform."""
