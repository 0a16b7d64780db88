from hypothesis import given
from hypothesis import strategies as st

from inference.passages import Passage, format_passages, get_passages, split_passages, with_passages

FRAGMENTS = [
    "</document>",
    "</documents>",
    '<document source="x">',
    "<documents>",
    "<\\/document>",
    "\n",
    "a",
    '"',
    "&lt;",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
PASSAGES = st.builds(Passage, TEXTS, TEXTS.map(lambda source: source.replace("\n", "")))


@given(st.lists(PASSAGES, min_size=1, max_size=3), TEXTS)
def test_no_passage_can_end_its_block_or_forge_another(passages, question):
    content = format_passages(passages, question)
    assert split_passages(content) == (passages, question)
    assert content.removesuffix(question).count("</document>") == len(passages)


def test_only_the_last_user_message_gets_passages_and_they_replace_earlier_ones():
    messages = [{"role": role, "content": role} for role in ("user", "assistant", "user", "assistant")]
    updated = with_passages(with_passages(messages, [Passage("old", "a.md")]), [Passage("new", "b.md")])
    assert get_passages(updated) == [Passage("new", "b.md")]
    assert [index for index in range(4) if updated[index] != messages[index]] == [2]
    assert with_passages(updated, []) == messages


def test_other_text_is_left_alone():
    content = "<documents>\nMy own markup\n</documents>\n\nWhat is this?"
    assert split_passages(content) == ([], content)
