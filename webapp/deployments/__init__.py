"""Operating deployments: changing them behind a test set, comparing a rollout's arms, usage reports, and refresh."""
