"""Turning a file into passages. Needs no Django, since it runs in a confined child process."""
