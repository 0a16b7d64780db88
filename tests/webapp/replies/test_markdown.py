import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from inference.messages import make_assistant_message
from webapp.replies.markdown import code, incremental
from webapp.replies.markdown.incremental import IncrementalRenderer
from webapp.replies.markdown.messages import render_message
from webapp.replies.markdown.render import render, render_tokens
from webapp.replies.templatetags.markdown import markdown, structured, tool_definitions

HOSTILE = [
    "<script>alert(1)</script>",
    '<div hx-get="/people" hx-trigger="load">x</div>',
    "<img src=x onerror=alert(1)>",
    "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](data:text/html,x) <javascript:alert(1)> [d](//a.example)",
    "![secret](https://a.example/pixel.png) [![x](https://a.example/x.png)](https://a.example)",
    '[a](https://a.example/"onmouseover="alert(1)) https://a.example/\'onclick=x',
    '```"><script>alert(1)</script>\n</code></pre><script>alert(1)</script>\n```',
    r"$\text{<script>alert(1)</script>}$ $\text{&lt;img src=x&gt;}$",
    r"$\href{javascript:alert(1)}{x}$ $\style{position:fixed}{x}$ $\class{htmx}{x}$",
    r'$\hspace{1" onclick="alert(1)}$',
    "$$\n<b>\n$$ <i>",
    "| a |\n|:-:|\n| <b>x</b> |",
    "<think><script>alert(1)</script></think><iframe>",
]
FRAGMENTS = [
    *("word", "Two words", " ", "\n", "\n", "\n\n", "\r\n", "- ", "* ", "1. ", "12", ".", "  ", "    ", "> ", "# "),
    *("```", "```python\n", "~~~", '"""', "**", "`", "_", "|", "| a | b |\n", "|-|-|\n", "---", "===", "\t", "\xa0"),
    *("$", "$$", "\\[", "\\]", "x^2", "<think>", "</think>", "<", "&amp;", "[a](https://a.example)", "é中😀"),
]


class Page(HTMLParser):
    """What `applyPatches` does, on a tree of [tag, attributes, children]."""

    def __init__(self, html=""):
        super().__init__()
        self.root = ["div", {}, []]
        self.stack, self.elements = [self.root], []
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attrs):
        element = [tag, dict(attrs), []]
        self.stack[-1][2].append(element)
        self.elements.append(element)
        if tag not in ("br", "hr"):
            self.stack.append(element)

    def handle_endtag(self, tag):
        assert self.stack.pop()[0] == tag

    def handle_data(self, data):
        self.stack[-1][2].append(data)

    def apply(self, patches):
        for patch in patches:
            parent = self.root
            if isinstance(patch, str):
                while parent[2] and not isinstance(parent[2][-1], str) and self.contains_text(parent[2][-1], parent):
                    parent = parent[2][-1]
                parent[2].append(patch)
                continue
            path, start, html = patch
            for number in path:
                parent = parent[2][number]
            assert start <= len(parent[2])
            parent[2][start:] = Page(html).root[2]

    @staticmethod
    def contains_text(element, parent):
        inline = element[0] in ("a", "em", "strong", "s", "code", "span", "math", "br", "hr")
        return not inline or parent[0] == "pre" or element[1].get("class") == "line"

    def to_html(self, node=None):
        node = self.root if node is None else node
        return node if isinstance(node, str) else f"<{node[0]} {node[1]}>{''.join(map(self.to_html, node[2]))}</>"


def split_words(text):
    return re.findall(r"\s*\S+|\s+", text)


@pytest.mark.parametrize("text", HOSTILE)
def test_output_is_text(text):
    calls = [{"type": "function", "function": {"name": text, "arguments": {text: text, "list": [text]}}}]
    displayed = [
        markdown(text),
        structured({"role": "assistant", "content": "", "reasoning_content": text, "tool_calls": calls}),
        structured({"role": "tool", "name": text, "content": text}),
        tool_definitions([{"type": "function", "function": {"name": text, "description": text}}]),
    ]
    for tag, attributes, _ in Page("".join(displayed)).elements:
        assert tag not in ("script", "img", "iframe", "b", "i")
        assert not [name for name in attributes if name.startswith(("on", "hx-")) or name in ("style", "src")]
        assert attributes.get("href", "https://").startswith("https://")
        assert attributes.get("class") != "htmx"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("| a |\n|--:|\n| 1 |", '<td class="align-right">1</td>'),
        ("```python\nif x: pass\n```", '<span class="line"><span class="hl-keyword">if</span> x: '),
        ("```nonesuch\na < b", '<span class="line">a &lt; b</span>'),
        ("$x^2$", "<msup><mi>x</mi><mn>2</mn></msup>"),
        (r"\(a < b\)", "<mo>&lt;</mo>"),
        ("So:\n\\[\na\n- b\n\\]", '<math display="block"><mrow><mi>a</mi><mo>−</mo><mi>b</mi>'),
        ("It costs $5, or $10 with tax.", "<p>It costs $5, or $10 with tax.</p>"),
        ("Set $HOME/$USER", "<p>Set $HOME/$USER</p>"),
        (r"$\left( x$", r"<code>\left( x</code>"),
        (r"$\def\a{\a\a}\a$", r"<code>\def\a{\a\a}\a</code>"),
        ("这是**“重点”**内容，**注意：**请看", "这是<strong>“重点”</strong>内容，<strong>注意：</strong>请看"),
        ("**스크립트(script)**는 2 * 3 * 四", "<strong>스크립트(script)</strong>는 2 * 3 * 四"),
        ("a**(b)**c", "<p>a**(b)**c</p>"),
        ("| a | b |\n|-|-|\n| `x|y` | $|x|$ |", "<td><code>x|y</code></td><td><math"),
        ("| `a|b` |\n|-|\n| c \\| d |", "<th><code>a|b</code></th></tr></thead><tbody><tr><td>c | d</td>"),
        ("|a|b|\n|-|-|\n|5$|6$|\n|$5|$6|", "<td>5$</td><td>6$</td></tr><tr><td>$5</td><td>$6</td>"),
        ("| a |\n|-|\n| b | c |", "<td>b</td><td>c</td>"),
        ("Use <think> tags.", "<p>Use &lt;think&gt; tags.</p>"),
        ("(See https://a.example/b_(c).)", ">https://a.example/b_(c)</a>.)"),
        ("3. c\n4. d", '<ol start="3">'),
        ("[1]: https://a.example", "<p>[1]: <a"),
    ],
)
def test_renders(text, expected):
    assert expected in render(text)


def test_a_structured_message_shows_its_parts_apart():
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    displayed = structured({"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [call]})
    assert re.search(r"<details.*Hm\..*</details><p>Wait\.</p>.*weather.*<dt>city</dt><dd><p>Oslo", displayed)
    assert "<dt>sky</dt><dd><p>*grey*</p>" in structured({"role": "tool", "content": '{"sky": "*grey*"}'})


def test_a_thought_between_tags_in_an_old_dataset_is_folded_only_for_an_assistant():
    folded = "<summary>Reasoning</summary><div><p>Hm.</p></div></details><p>Yes.</p>"
    assert folded in structured({"role": "assistant", "content": "<think>Hm.</think>Yes."})
    assert "<details" not in structured({"role": "user", "content": "<think>Hm.</think>Yes."})


def test_long_code_is_highlighted_in_pieces_and_stays_whole():
    source = 'def f():\n    """One.\n\n    if two\n    """\n\n' * 300 + "x = 1\n" * 1500
    assert max(map(len, code._split_chunks(source))) <= code.CHUNK_CHARACTERS
    displayed = code.render_lines(source, "python")
    assert re.sub("<[^>]+>", "", displayed) == source and displayed.count("hl-keyword") == 300


def test_short_rows_under_a_wide_heading_are_not_padded():
    text = ("|a" * 250 + "|\n" + "|-" * 250 + "|\n" + "b\n" * 250 + "\n") * 6
    assert len(render(text)) < 10 * len(text)


@given(st.lists(st.lists(st.sampled_from(["a", "", "b c", "*d*", "\\|", "`e`"]), min_size=3, max_size=3), min_size=1))
def test_a_regular_table_is_as_markdown_it_renders_it(rows):
    lines = [f"| {' | '.join(row)} |" for row in rows]
    text = "\n".join(["Before", lines[0], "|-|-|-|", *lines[1:], "> After"])
    assert render(text) == render_tokens(MarkdownIt().enable("table").parse(text))


TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=60).map("".join)


@settings(max_examples=300)
@given(TEXTS | st.just(""), TEXTS, st.integers(1, 9), st.sampled_from(["", "", " A late thought"]))
def test_patches_add_up_to_the_whole_rendering(reasoning, text, step, late):
    renderer, page = IncrementalRenderer(), Page()
    for end in range(0, len(reasoning + text), step):
        page.apply(renderer.update(text[: max(0, end - len(reasoning))], reasoning[:end]))
    message = make_assistant_message(text, reasoning + late, [{"function": {"name": "f", "arguments": {}}}])
    page.apply(renderer.finish(message))
    assert page.to_html() == Page(render_message(message)).to_html()


def test_the_page_is_right_after_every_word():
    text = (
        "# A title\n\nSome plain words, and *one* more.\n\n1. first item\n2. second item\n   - inner one\n3. third"
        "\n\n```\nx = 1\n\n  y = 2\nz = 3\n```\n\n| a | b |\n|---|---|\n| c | d |\n| e | f |\n\nThe end of it."
    )
    renderer, page, so_far = IncrementalRenderer(), Page(), ""
    for word in split_words(text):
        so_far += word
        page.apply(renderer.update(so_far))
        assert page.to_html() == Page(render(so_far)).to_html(), so_far


def test_open_emphasis_is_not_shown_as_stars():
    assert IncrementalRenderer().update("A **bold start") == [((), 0, "<p>A <strong>bold start</strong></p>")]


def test_finished_blocks_are_never_sent_again():
    renderer, text = IncrementalRenderer(), "Alpha.\n\n- beta\n- gamma\n- d"
    renderer.update(text)
    renderer.update(text := text + "elta\n- e")
    patches = renderer.update(text := text + "psilon\n- zeta")
    assert not re.search("Alpha|beta|gamma", str(patches))
    renderer.update(text := text + "\n\nEta")
    assert renderer.finish(make_assistant_message(text + " theta.")) == [((), 2, "<p>Eta theta.</p>")]


@pytest.mark.parametrize(
    ("head", "part"),
    [
        ("", "Words in a **short** paragraph.\n\n"),
        ("", "one *endless* paragraph "),
        ("```python\n", "total = add(total, 1)  # more\n"),
        ("", "- an item with `code` in it\n"),
        ("- top\n", "  - an inner item\n"),
        ("| a | b |\n|---|---|\n", "| one | two |\n"),
        ("", "> a quoted line\n"),
    ],
)
def test_work_per_character_does_not_grow_with_the_reply(monkeypatch, head, part):
    parse, parsed = incremental.parse, []
    monkeypatch.setattr(incremental, "parse", lambda source: parsed.append(len(source)) or parse(source))

    def count_parsed_characters(size):
        parsed.clear()
        text, renderer = head + part * (size // len(part)), IncrementalRenderer()
        sent = [renderer.update(text[:end]) for end in range(0, len(text), 16)]
        sent += renderer.finish(make_assistant_message(text))
        return sum(parsed) / len(text), len(str(sent)) / len(text)

    short, long = count_parsed_characters(1_200), count_parsed_characters(16_000)
    assert long[0] <= short[0] * 1.1
    assert long[1] <= short[1] * 1.15


def test_a_line_break_tag_counts_only_in_a_table_cell_and_outside_code():
    html = render("a<br>b\n\n| x | y |\n|---|---|\n| c<br/>d | `<br>` |")
    assert "a&lt;br&gt;b" in html and "<td>c<br>d</td><td><code>&lt;br&gt;</code></td>" in html
