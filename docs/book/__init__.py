"""The Sphinx extensions that make the book live. static/ holds what they run in the reader's browser."""
