"""Replies that outlive their socket, for the chat and the arena.

A reply is a row (`rows`) that one web process writes under a lease (`writing`) and any socket may follow (`sockets`).
"""
