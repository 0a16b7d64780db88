"""A corpus that every Python installation has, so that a first model needs no download."""

import re


def load_python_docs() -> str:
    """The prose of the language reference, without its headings, grammar rules, tables and code."""
    from pydoc_data.topics import topics

    blocks = (block for topic in topics.values() for block in re.split(r"\n\s*\n", topic))
    paragraphs = (_extract_prose(block) for block in blocks)
    return "\n\n".join(dict.fromkeys(paragraph for paragraph in paragraphs if paragraph))


def _extract_prose(block: str) -> str:
    if re.search(r"::=|>>>|^\s*[|+#]|^\s*([-=*~^])\1{3,}|^\s*(def|class) \w+[(:]", block, re.MULTILINE):
        return ""
    text = " ".join(re.sub(r"-\n\s*", "-", block).split())
    text = re.sub(r"^(\*|\d+\.) | \[\d+\]", "", text)
    text = re.sub(r"\*+(\w[^*]*)\*+", r"\1", text)  # emphasis
    text = re.sub(r'"([\w.]+)(?:\(\))?"', r"\1", text)  # names, which the topics put in quotes
    sentences = re.split(r"(?<=[.?!]) (?=[A-Z])", text)
    return " ".join(s for s in sentences if re.fullmatch(r"[A-Z][\w ,;:'’.()“”/-]{20,}[.?!]", s))
