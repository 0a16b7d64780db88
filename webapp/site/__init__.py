"""The installation as a whole: the overview, status and health pages, the web server, backup and restore."""
