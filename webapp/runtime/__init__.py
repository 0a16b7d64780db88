"""Processes: the command line, `serve`, child processes, the sweeper, and the address of the engine."""
