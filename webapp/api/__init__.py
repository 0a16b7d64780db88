"""The HTTP API: OpenAI's under /v1, and the rest of the loop under /api/."""
