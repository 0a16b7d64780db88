"""What all pages share: middleware, limits, error pages, forms, downloads, charts and navigation."""
