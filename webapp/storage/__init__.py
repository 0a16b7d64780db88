"""Stored files, the SQLite back end and the database schema."""
