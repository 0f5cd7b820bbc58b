"""The IR as data, for saved models. docs/reference/stored-format.md describes the format.

What a release has written must open in every later one, so format 1 never changes: a change to it
is a new format, with a reader beside this one. tests/stored keeps files of each.
"""
