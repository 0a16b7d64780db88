"""Rubrics: their versions, the judgment cache, and the pages and jobs that edit and fit them."""
