import pytest

from inference.errors import Refused
from tests.support.datasets import make_assistant_turn, make_ranking, make_system_turn, make_user_turn, read, write
from training.records import Record, Response
from webapp.datasets import formats

PROMPT_ONLY = Record([make_user_turn("Q")])
ANSWER = make_ranking("Q", "A")
PAIR = make_ranking("Q", "A", "B")
BAD = Record([make_user_turn("Q")], [Response("A", bad=True)])
HISTORY = [make_user_turn("Hi"), make_assistant_turn("Hello")]


def make_human_turn(text):
    return {"from": "human", "value": text}


def make_gpt_turn(text):
    return {"from": "gpt", "value": text}


def make_reply_node(text, rank=None, *replies, **more):
    return {"role": "assistant", "text": text, "rank": rank, "replies": list(replies), **more}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data.jsonl"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q"}, PROMPT_ONLY),
        ({"prompt": [make_user_turn("Q")]}, PROMPT_ONLY),
        ({"messages": [make_user_turn("Q")]}, PROMPT_ONLY),
        ("Q", PROMPT_ONLY),
        (
            {"question_id": 81, "turns": ["Q", "Again"]},
            Record([make_user_turn("Q")], meta={"question_id": 81, "follow_ups": ["Again"]}),
        ),
        ({"text": "Prose"}, Record([], [Response("Prose")])),
        ({"prompt": "Q", "completion": "A"}, ANSWER),
        ({"prompt": [make_user_turn("Q")], "completion": [make_assistant_turn("A")]}, ANSWER),
        ({"messages": [make_user_turn("Q"), make_assistant_turn("A")]}, ANSWER),
        (
            {"messages": [make_user_turn([{"type": "text", "text": "Q"}]), {"role": " Assistant", "content": "A"}]},
            ANSWER,
        ),
        ({"conversations": [make_human_turn("Q"), {"from": "chatgpt", "value": "A"}]}, ANSWER),
        (
            {"problem": "Q", "solution": "A", "messages": [make_user_turn("Q"), make_assistant_turn("A")]},
            make_ranking("Q", "A", meta={"problem": "Q", "solution": "A"}),
        ),
        (
            {
                "prompt": "Q",
                "chosen": "A",
                "rejected": "B",
                "messages": [make_user_turn("Q"), make_assistant_turn("A")],
            },
            PAIR,
        ),
        ({"instruction": "Q", "input": "", "output": "A"}, ANSWER),
        ({"instruction": "Q", "input": None, "output": 42}, make_ranking("Q", "42")),
        ({"instruction": "Q", "input": "more", "output": "A"}, make_ranking("Q\n\nmore", "A")),
        (
            {"instruction": "Q", "output": "A", "system": "S", "history": [["Hi", "Hello"]]},
            Record([make_system_turn("S"), *HISTORY, make_user_turn("Q")], [Response("A")], True),
        ),
        (
            {"messages": [*HISTORY, make_user_turn("Q"), make_assistant_turn("A")]},
            Record([*HISTORY, make_user_turn("Q")], [Response("A")], True),
        ),
        (
            {
                "messages": [
                    make_user_turn("Hi"),
                    make_assistant_turn("Hello") | {"weight": 0},
                    make_user_turn("Q"),
                    make_assistant_turn("A"),
                ]
            },
            Record([*HISTORY, make_user_turn("Q")], [Response("A")], False),
        ),
        ({"prompt": "Q", "completion": "A", "label": False}, BAD),
        ({"prompt": "Q", "completion": "A", "label": True}, ANSWER),
        ({"messages": [make_user_turn("Q"), make_assistant_turn("A")], "label": False}, BAD),
        ({"instruction": "Q", "output": "A", "kto_tag": "false"}, BAD),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, PAIR),
        (
            {
                "prompt": [make_user_turn("Q")],
                "chosen": [make_assistant_turn("A")],
                "rejected": [make_assistant_turn("B")],
            },
            PAIR,
        ),
        (
            {
                "chosen": [make_user_turn("Q"), make_assistant_turn("A")],
                "rejected": [make_user_turn("Q"), make_assistant_turn("B")],
            },
            PAIR,
        ),
        (
            {
                "prompt": "Q",
                "chosen": [make_user_turn("Q"), make_assistant_turn("A")],
                "rejected": [make_user_turn("Q"), make_assistant_turn("B")],
            }
            | {"messages": [make_user_turn("Q"), make_assistant_turn("A")]},
            make_ranking("Q", "A", "B", meta={"messages": [make_user_turn("Q"), make_assistant_turn("A")]}),
        ),
        (
            {
                "input": {"messages": [make_user_turn("Q")]},
                "preferred_output": [make_assistant_turn("A")],
                "non_preferred_output": [make_assistant_turn("B")],
            },
            PAIR,
        ),
        ({"conversations": [make_human_turn("Q")], "chosen": make_gpt_turn("A"), "rejected": make_gpt_turn("B")}, PAIR),
        (
            {"instruction": "Q", "input": "", "output": "unused", "chosen": "A", "rejected": "B"},
            make_ranking("Q", "A", "B", meta={"output": "unused"}),
        ),
        ({"instruction": "Q", "input": "", "output": ["A", "B"]}, PAIR),
        (
            {
                side: f"\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Q\n\nAssistant: {text}"
                for side, text in (("chosen", "A"), ("rejected", "B"))
            },
            Record([*HISTORY, make_user_turn("Q")], PAIR.responses, endorses_context=False),
        ),
        ({"prompt": "Q", "responses": ["A", "B"]}, Record([make_user_turn("Q")], [Response("A"), Response("B")])),
        ({"prompt": "Q", "response_1": "A", "response_2": "B", "score_1": "9", "score_2": "1,5"}, PAIR),
        (
            {"prompt": "Q", "responses": ["A", "B", "C"], "ranks": [3, 1, 3]},
            Record([make_user_turn("Q")], [Response("A", 1), Response("B", 0), Response("C", 1)]),
        ),
        (
            {
                "instruction": "Q",
                "correct_answers": ["None"],
                "completions": [
                    {"model": "x", "response": "A", "overall_score": 10, "fine-grained_score": 2.5},
                    {"model": "y", "response": "B", "overall_score": 7, "fine-grained_score": 4.0},
                ],
            },
            Record(
                [make_user_turn("Q")],
                [Response("A", 1, model="x"), Response("B", 0, model="y")],
                meta={"correct_answers": ["None"]},
            ),
        ),
        (
            {"prompt": "Q", "response_a": "A", "response_b": "B", "winner": "tie (bothbad)"},
            Record([make_user_turn("Q")], [Response("A", bad=True), Response("B", bad=True)]),
        ),
    ],
)
def test_a_format_is_recognized_from_its_fields(file, row, expected):
    assert read(file, [row]) == ([expected], {})


@pytest.mark.parametrize(
    ("chosen", "rejected", "expected"),
    [
        ("The sky is blue.", "The sky is black.", ("The sky is", " blue.", " black.")),
        ("The sky is blue", "The sky is bluer", ("The sky is", " blue", " bluer")),
        ("The sky is blue", "The sky is blue today", ("The sky is", " blue", " blue today")),
        ("天空是蓝色", "天空是绿色", ("天空是", "蓝色", "绿色")),
    ],
)
def test_an_implicit_prompt_ends_between_words(file, chosen, rejected, expected):
    assert read(file, [{"chosen": chosen, "rejected": rejected}])[0] == [make_ranking(*expected)]


def test_transcripts_that_differ_early_or_end_empty_are_skipped(file):
    start = "\n\nHuman: Q\n\nAssistant:"
    rows = [
        {"chosen": f"{start} A", "rejected": f"{start} B"},
        {
            "chosen": f"{start} A\n\nHuman: More\n\nAssistant: C",
            "rejected": f"{start} B\n\nHuman: More\n\nAssistant: D",
        },
        {"chosen": start, "rejected": f"{start} B"},
    ]
    assert read(file, rows) == (
        [PAIR],
        {2: "chosen and rejected differ before their last turn", 3: "chosen's last turn is empty"},
    )


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "chosen and rejected are equal"),
        ({"prompt": "Q", "chosen": "A"}, "rejected is missing"),
        ({"prompt": "Q"}, "chosen is missing"),
        ({"prompt": " ", "chosen": "A", "rejected": "B"}, "prompt is empty"),
        ({"prompt": "Q", "chosen": {"x": 1}, "rejected": "B"}, "chosen has the role None"),
        ({"prompt": [{"role": "critic", "content": "1"}], "chosen": "A", "rejected": "B"}, "has the role 'critic'"),
        ({"prompt": [make_system_turn("S")], "chosen": "A", "rejected": "B"}, "no user turn"),
        ({"prompt": "Q \ud83d", "chosen": "A", "rejected": "B"}, "lone surrogate (U+D83D)"),
        ({"prompt": "Q\0", "chosen": "A", "rejected": "B"}, "NUL"),
        (7, "is 7, not an object"),
    ],
)
def test_a_bad_row_is_skipped_with_its_number_and_reason(file, row, reason):
    good = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    records, skipped = read(file, [good, row, good])
    assert records == [PAIR, PAIR]
    assert list(skipped) == [2]
    assert reason in skipped[2]


def test_a_row_without_its_answer_does_not_become_a_prompt(file):
    rows = [{"instruction": "Q"}, {"instruction": "Q", "output": "A"}]
    assert read(file, rows) == ([ANSWER], {1: "the response is missing"})


def test_instruction_formats_may_share_a_file(file):
    rows = [{"messages": [make_user_turn("Q"), make_assistant_turn("A")]}, {"instruction": "Q", "output": "A"}]
    assert read(file, rows) == ([ANSWER, ANSWER], {})


def test_a_tree_gives_each_ranked_group_with_its_path(file):
    follow_up = {
        "role": "prompter",
        "text": "More",
        "replies": [make_reply_node("D", 1), make_reply_node("E", 0), make_reply_node("Unranked")],
    }
    replies = [make_reply_node("A", 1, follow_up), make_reply_node("B", 0), make_reply_node("Spam", 2, deleted=True)]
    trees = [
        {"message_tree_id": "1", "prompt": {"role": "prompter", "text": "Q", "replies": replies}},
        {"message_tree_id": "2", "prompt": {"role": "prompter", "text": "Q", "replies": [make_reply_node("Alone")]}},
    ]
    meta = {"message_tree_id": "1"}
    assert read(file, trees) == (
        [
            Record([make_user_turn("Q")], [Response("A", 1), Response("B", 0)], meta=meta),
            Record(
                [make_user_turn("Q"), make_assistant_turn("A"), make_user_turn("More")],
                [Response("D", 1), Response("E", 0)],
                meta=meta,
            ),
        ],
        {2: "the tree has no ranked replies"},
    )


@pytest.mark.parametrize(
    ("votes", "pairs"),
    [((2, 2, 1), [(1, 0)]), ((1, 1, 0), [(0, 1)]), ((1, 2, 0), []), ((0, 0, 2), [])],
)
def test_votes_give_a_pair_only_by_a_margin_and_are_all_kept(file, votes, pairs):
    row = {"instruction": "Q", "response1": True, "response2": "B", "cmp_key": "x_y"}
    [record], _ = read(file, [row | {f"annotator{n}": vote for n, vote in enumerate(votes, 1)}])
    assert list(record.pairs()) == pairs
    assert [(response.text, response.model) for response in record.responses] == [("true", "x"), ("B", "y")]
    assert [opinion["ranks"] for opinion in record.meta["rankings"]] == [
        [[0, 0], [0, 1], [1, 0]][vote] for vote in votes
    ]


def test_other_columns_need_a_mapping(tmp_path):
    path = write(tmp_path / "faq.csv", "Frage,Gute Antwort,output\nQ,A,stale\n")
    with pytest.raises(formats.UnrecognizedFormatError, match="frage, gute_antwort"):
        read(path)
    assert read(path, mapping={"prompt": "Frage", "response": "Gute Antwort"})[0] == [
        make_ranking("Q", "A", meta={"output": "stale"})
    ]
    assert read(path, mapping={"prompt": "Frage"}) == ([make_ranking("Q", "stale", meta={"gute_antwort": "A"})], {})
    with pytest.raises(Refused, match="no column named antwort"):
        read(path, mapping={"prompt": "Frage", "response": "Antwort"})
    with pytest.raises(Refused, match="no field named frage"):
        read(path, mapping={"frage": "Frage"})


def test_votes_without_text_are_not_taken_for_prompts(tmp_path):
    with pytest.raises(Refused, match="leaderboard"):
        read(tmp_path / "votes.csv", "prompt,winner,left,right\n8,tie,x,y\n")


def test_a_text_file_is_lines_paragraphs_or_prompts(tmp_path):
    def read_texts(content, **options):
        return [record.prompt for record in read(tmp_path / "a.txt", content, **options)[0]]

    assert read_texts("one\r\ntwo\r\n\r\nthree") == ["one", "two", "three"]
    assert read_texts("one\r\ntwo\r\n\r\n" * 6) == ["one\ntwo"] * 6
    assert read_texts("one\ntwo\n\n" * 6, lines="texts") == ["one", "two"] * 6
    assert read(tmp_path / "a.txt", " Q \n", lines="prompts")[0] == [PROMPT_ONLY]
