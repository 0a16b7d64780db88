"""A model's Markdown as HTML that is safe to show: `render` for a whole text, `incremental` for a growing one."""
