"""The operations under /api/, a module for each app. Each calls the actions that the pages call."""
