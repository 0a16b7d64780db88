"""The arena, matches of a tuned model against its parent, and the leaderboard."""
