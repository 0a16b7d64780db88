import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.datasets import make_ranking, make_user_turn
from training.records import Record, Response, compute_split_point
from webapp.datasets.curation.personal_data import mask_record, mask_text

PRIVATE_KEY = "-----BEGIN RSA PRIVATE KEY-----\nMIIB\nAAAA\n-----END RSA PRIVATE KEY-----"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Write to ann@example.org.", "Write to [EMAIL]."),
        ("Zoë.o'neil@bücher.de or rené+x@mail.example.co.uk.Thanks", "[EMAIL] or [EMAIL].Thanks"),
        ("请发到ann@example.cn谢谢", "请发到[EMAIL]谢谢"),
        (
            "Ünï +44 20 7946 0958, (415) 555-2671, 555-123-4567 or 020 7946 0958",
            "Ünï [PHONE], [PHONE], [PHONE] or [PHONE]",
        ),
        ("Au 07 81 23 45 67 ou 01.42.68.53.00", "Au [PHONE] ou [PHONE]"),
        ("番号は080-4321-8765です", "番号は[PHONE]です"),
        ("Try 212-736-5000 ext. 7 (or 1-800-356-9377)", "Try [PHONE] (or [PHONE])"),
        ("Mine is 123-456-7890, 0612345678 or 0044 20 7946 0958", "Mine is [PHONE], [PHONE] or [PHONE]"),
        ("请联系王先生 13912345678", "请联系王先生 [PHONE]"),
        ("phone: 4155552671", "phone: [PHONE]"),
        ("手机号是13800138000", "手机号是[PHONE]"),
        ("Call me on +14155552671 10 times", "Call me on [PHONE] 10 times"),
        ("Card 4242 4242 4242 4242 03/29", "Card [CARD] 03/29"),
        ("5555555555554444 987, 3782-822463-10005", "[CARD] 987, [CARD]"),
        (f"sk-proj-{'aB3' * 12} ghp_{'a' * 36} hf_{'a' * 34}", "[KEY] [KEY] [KEY]"),
        (f"令牌为sk-{'aB3' * 12}。", "令牌为[KEY]。"),
        (f"Bearer {'aB3' * 9} for postgres://app:hunter2@db.example.org/app.", "Bearer [KEY] for [KEY]."),
        (f"Use\n{PRIVATE_KEY}\nnow", "Use\n[KEY]\nnow"),
    ],
)
def test_personal_data_is_masked(text, expected):
    assert mask_text(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "3.14159265358, 2147483648, 5+12345678, 2024-01-02, 1234 5678 9012 3456",
        "git clone git@gitlab.com:team/app.git; scp a root@example.org:/srv; ssh://deploy@example.org",
        "logo@2x.png, h = A@b.transpose(0, 1), lodash@4.17.21",
        "What is 900-300-2000? 812-345-2671=-2204",
        "Widths: 128 256 1024. Ports 0080 0443. Host 192.168.100.200 on 01.02.2024 10:30",
        "The phone costs 1200000, and 0.4111111111111111 of it is tax.",
        "ISBN 978-0-306-40615-7",
    ],
)
def test_code_and_numbers_are_not_masked(text):
    assert mask_text(text) == text


@pytest.mark.parametrize("limit", [100, 1000, 10_000])
def test_lists_of_integers_are_not_masked(limit):
    rng = random.Random(limit)
    lists = [" ".join(str(rng.randrange(limit)) for _ in range(8)) for _ in range(300)]
    assert list(map(mask_text, lists)) == lists


def make_call_record(**arguments):
    call = {"type": "function", "function": {"name": "pay", "arguments": arguments}}
    return Record([make_user_turn("Pay it.")], [Response("", tool_calls=[call])])


def test_numbers_in_tool_arguments_are_masked_by_their_names_and_checksums():
    record = make_call_record(phone_number=4155552671, card=4242424242424242, amount=4155552671, mobile="0612345678")
    expected = make_call_record(phone_number="[PHONE]", card="[CARD]", amount=4155552671, mobile="[PHONE]")
    assert mask_record(record, counts := Counter()) == expected
    assert counts == {"phone numbers": 2, "card numbers": 1}


def test_a_masked_record_keeps_its_split_and_loses_a_pair_that_became_equal():
    record = make_ranking("Is ann@example.org right?", "ann@example.org", "bob@example.org", preferred=[(0, 1)])
    masked = mask_record(record)
    assert (masked.prompt, list(masked.pairs())) == ("Is [EMAIL] right?", [])
    assert compute_split_point(masked) == compute_split_point(record)


@given(st.text("0123456789 ()+-./@:axk[]é是", max_size=60))
def test_text_outside_the_placeholders_is_kept_in_order(text):
    remaining = iter(text)
    unmasked = mask_text(text).replace("[PHONE]", "").replace("[CARD]", "").replace("[EMAIL]", "").replace("[KEY]", "")
    assert all(character in remaining for character in unmasked)
