import pytest

from tests.support.datasets import make_user_turn, read
from training.records import Response
from webapp.datasets.formats import values

MQM = """system	doc	doc_id	seg_id	rater	source	target	category	severity
one	talk	1	1	r1	Good day.	<v>Gut</v> Tag.	Fluency/Grammar	Minor
one	talk	1	2	r1	Thanks.	Danke.	No-error	No-error
one	talk	1	1	r1	Good <v>day</v>.	Gut Tag.	Accuracy/Mistranslation	Major
one	talk	1	1	r2	Good day.	Gut Tag.	Accuracy/Mistranslation	Major
two	talk	1	1	r1	Good day.	"Guten Tag."	Fluency/Punctuation	Minor
three	talk	1	1	r1	Good day.	Guten Tag.	No-error	No-error
four	talk	1	1	r2	Good day.	Guten Tag.	No-error	No-error
five	talk	1	1	r2	Good day.	Banane	Non-translation!	Major
six	talk	1	1	r2	Good day.	Hallo	Other	Dreadful
"""


def test_mqm_errors_add_up_per_rater_and_average_over_raters(tmp_path):
    [record], skipped = read(tmp_path / "mqm_talks_ende.tsv", MQM)
    assert record.context == [make_user_turn("Translate this text from English into German.\n\nGood day.")]
    assert record.responses == [
        Response("Gut Tag.", 2, model="one"),
        Response('"Guten Tag."', 1, model="two"),
        Response("Guten Tag.", 0, model="three"),
        Response("Banane", 3, model="five"),
    ]
    assert record.meta["scores"] == [-5.5, -0.1, 0, -25]
    assert sorted(skipped) == [3, 10]


def test_any_table_of_scores_becomes_rankings(tmp_path):
    table = "lp;src;mt;{}\nen-fr;Yes;Oui;0,9\nen-fr;No;Non;1\nen-fr;Yes;Si;0,2\nen-fr;Yes;Ouais;0,2\nen-fr;No;Ne;n/a\n"

    def read_ranks(column, **options):
        [record], skipped = read(tmp_path / "a.csv", table.format(column), **options)
        assert record.prompt == "Translate this text from English into French.\n\nYes"
        assert sorted(skipped) == [3, 6]
        return [response.rank for response in record.responses]

    assert read_ranks("COMET") == read_ranks("mine", mapping={"score": "mine"}) == [0, 1, 1]
    assert read_ranks("hter") == read_ranks("score", lower_is_better=True) == [1, 0, 0]


def test_a_score_ranks_responses_only_where_prompts_repeat(tmp_path):
    [record], _ = read(tmp_path / "a.csv", "prompt,response,score\nQ,A,1\nQ,B,2\n")
    assert list(record.pairs()) == [(1, 0)]
    records, _ = read(tmp_path / "a.csv", "prompt,response,score\nQ,A,1\nR,B,2\n")
    assert [len(record.responses) for record in records] == [1, 1]


@pytest.mark.parametrize("cell", ["1200.5", "1200,5", "1,200.5", "1.200,5", "1\xa0200,5", "１２００．５"])
def test_a_score_is_read_as_a_spreadsheet_shows_it(cell):
    assert values.parse_number(cell, "score") == 1200.5


@pytest.mark.parametrize(
    ("cells", "scores"),
    [
        (["1,200", "90.5"], [1200, 90.5]),
        (["1.200", "90,5"], [1200, 90.5]),
        (["1,200", "0,905"], [1.2, 0.905]),
        (["1.200", "0.905"], [1.2, 0.905]),
        (["1,200", "2,905"], [1.2, 2.905]),
        (["1\xa0200", "1,200,000"], [1200, 1200000]),
    ],
)
def test_the_other_scores_of_a_ranking_tell_thousands_from_decimals(tmp_path, cells, scores):
    table = 'source;output;score\nQ;A;"{}"\nQ;B;"{}"\n'.format(*cells)
    [record], _ = read(tmp_path / "a.csv", table)
    assert record.meta["scores"] == scores
    [beside], _ = read(tmp_path / "b.csv", "prompt;response_1;response_2;score_1;score_2\nQ;A;B;{};{}\n".format(*cells))
    assert list(beside.pairs()) == list(record.pairs())


@pytest.mark.parametrize(("cell", "mark", "other"), [("1,200", ",", "."), ("1.200", ".", ",")])
def test_a_doubtful_score_is_reported_until_the_decimal_mark_is_stated(tmp_path, cell, mark, other):
    path = tmp_path / "a.csv"
    records, skipped = read(path, f"source;output;score\nQ;A;{cell}\nQ;B;850\nR;A;1\nR;B;2\n")
    assert (len(records), list(skipped)) == (1, [2, 3])
    assert f"'{cell}'" in skipped[2] and "state the decimal mark" in skipped[2]
    assert read(path, decimal=mark)[0][0].meta["scores"] == [1.2, 850]
    assert read(path, decimal=other)[0][0].meta["scores"] == [1200, 850]


def test_a_score_that_contradicts_the_stated_mark_is_reported(tmp_path):
    table = "prompt;response_1;response_2;score_1;score_2\nQ;A;B;1,5;2\nR;A;B;1.5;2\n"
    assert read(tmp_path / "a.csv", table, decimal=".")[1] == {2: "'1,5' is not a number with a decimal point"}


def test_the_other_columns_of_a_ranking_are_kept(tmp_path):
    [record], _ = read(tmp_path / "a.csv", "source,output,score,topic,id\nQ,A,1,law,7\nQ,B,2,law,8\n")
    assert record.meta == {"topic": "law", "id": ["7", "8"], "scores": [1, 2]}


def test_a_source_is_the_same_however_its_accents_were_typed(tmp_path):
    [record], skipped = read(tmp_path / "a.csv", "source,output,score\nCaf\xe9,A,1\nCafe\u0301,B,2\n")
    assert list(record.pairs()) == [(1, 0)] and not skipped
