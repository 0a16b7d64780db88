"""Every command line in the manual is one that the parser accepts."""

import re
import shlex
from itertools import takewhile

import pytest
from django.core.management import get_commands, load_command_class

from tests.support.site import ROOT

COMMAND_LINE = re.compile(r"^ *(?:[A-Z_]+=\S+ )*(?:whetstone|\./run) ((?!test)[a-z].*?)$", re.M)


def list_documented_commands():
    texts = (path.read_text().replace("\\\n", " ") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
    return [line for text in texts for line in COMMAND_LINE.findall(text) if " [" not in line]


def test_the_manual_has_commands():
    assert len(list_documented_commands()) > 50


@pytest.mark.parametrize("line", list_documented_commands())
def test_the_parser_accepts(line):
    name, *arguments = takewhile(lambda word: word not in ("&&", "|", ">", "<"), shlex.split(line, comments=True))
    parser = load_command_class(get_commands()[name], name).create_parser("whetstone", name)
    assert parser.parse_known_args(arguments)[1] == []
