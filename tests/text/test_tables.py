import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastlm.text.tables import read_table, write_csv

ROWS = [["a fine, warm film", "NA"], ["dull; far too long", "None"], ["好看", "01"], ["it drags", "NA"]]
CLEAN = 'text,label\n"a fine, warm film",NA\ndull; far too long,None\n好看,01\nit drags,NA\n'
SEMICOLONS = 'text;label\na fine, warm film;NA\n"dull; far too long";None\n好看;01\nit drags;NA\n'
TABS = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        TABS,
        CLEAN.replace("\n", "\n,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        "Film reviews\n\n" + CLEAN,
        "Review,\nExported 3 May, 2024\n" + CLEAN,
        "Films, by hand\n" + SEMICOLONS,
        CLEAN.replace("text,label", " TEXT , Label"),
        CLEAN.replace("好看", "text,label\n好看"),
    ],
)
def test_a_saved_file_gives_the_clean_files_rows(read, content):
    table = read(content)
    assert table.rows == ROWS
    assert (table.index("text"), table.index("label")) == (0, 1)


def test_what_is_skipped_is_reported(read):
    table = read("Film reviews\n\n" + CLEAN)
    assert table.lines == [4, 5, 6, 7]
    assert "line 1: skipped the title 'Film reviews'" in table.notes[0]


def test_a_lone_quotation_mark_in_a_tsv_swallows_no_rows(read):
    table = read('text\tlabel\n"so good\t1\nfine\t1\nonly 12"\t0\n', "data.tsv")
    assert table.column(0) == ['"so good', "fine", 'only 12"']


def test_a_spreadsheets_tsv_is_unquoted(read):
    table = read('text\tlabel\n"two\nlines"\t1\n"a ""hit"""\t0\n', "data.tsv")
    assert table.column(0) == ["two\nlines", 'a "hit"']


@pytest.mark.parametrize(
    ("content", "columns", "rows"),
    [
        ("good,1\nbad,0\n", ["1", "2"], 2),
        ("why is that?,question\nit is so,statement\nwho,question\n", ["1", "2"], 3),
        ("Meinung,Note\ngut,1\nschlecht,5\n", ["Meinung", "Note"], 2),
        ("Umfrage\nMeinung,Urteil\na b,ja\nc d,ja\n", ["Meinung", "Urteil"], 2),
        ("utterance,act\nhi,greeting\nno,answer\nyes,answer\n", ["utterance", "act"], 3),
        ("hi,greeting\nno,answer\nyes,answer\nho,greeting\n", ["1", "2"], 4),
        (",text\n0,good\n1,bad\n", ["1", "text"], 2),
        ("text\ngood; very\nbad; very\n", ["text"], 2),
        ("This one is rather good.\nThat one is not.\n", ["1"], 2),
    ],
)
def test_a_header_is_told_from_data(read, content, columns, rows):
    table = read(content)
    assert (table.columns, len(table.rows)) == (columns, rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\ngood,1\nfine, really,1\n", "line 3: 3 cells"),
        ("a.csv", "text,label\ngood\nbad,0\n", "line 2: 1 cells"),
        ("a.csv", "good\nbad,0\nfine,1\n", "line 1: 1 cells"),
        ("a.csv", 'text,label\ngood,1\n"bad,0\nfine,1\n', "line 3: a cell opens with a quotation mark"),
        ("a.csv", "apple,fruit\nleek,vegetable\n", "line 1: cannot tell .* --header or --no-header"),
        ("a.csv", "text,spam\nbuy it,spam\nhello,ham\n", "line 1: cannot tell"),
        ("a.csv", "good;1,5\nbad;0,5\n", "pass --delimiter"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", CLEAN.encode("gbk"), "line 4: .*--encoding"),
        ("a.xlsx", "PK", "export the table as CSV"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: expected one JSON object"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: .*surrogate"),
        ("a.jsonl", '{"text": "a", "Text": "b"}\n', "line 1: .*twice"),
        ("a.tsv", "in\tO\nOslo\tB-LOC\n\nhi\tO\n", "--format conll"),
        ("a.conll", "a\tO\nb\nc\tO\n", "line 2: .* 2 fields"),
    ],
)
def test_a_doubtful_file_gets_its_line_and_the_cause(read, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(content, name)


def test_options_settle_doubts(read):
    assert read(CLEAN.encode("gbk"), encoding="gbk").rows == ROWS
    assert len(read("apple,fruit\nleek,vegetable\n", header=False).rows) == 2
    assert read("apple,fruit\nleek,vegetable\n", header=True).columns == ["apple", "fruit"]
    assert read("good;1,5\nbad;0,5\n", delimiter=";").column(1) == ["1,5", "0,5"]


def test_json_values_stay_as_typed(read):
    content = '{"text": "a\u2028b", "label": 1.50}\n\n{"Label": true, "text": null, "tags": [1]}\n'
    table = read(content, "a.jsonl")
    assert table.rows == [["a\u2028b", "1.50", ""], ["", "true", ["1"]]]
    assert table.lines == [1, 3]


@pytest.mark.parametrize(
    "content",
    [
        "#\tO\nOslo\tB-LOC\n\t\nhi\tO\n",
        "-DOCSTART- -X- O\n\n# SYM O\nOslo NNP B-LOC\n\n\nhi UH O",
        "# id = 1\n1-2\t#Oslo\t_\n1\t#\tO\n2\tOslo\tB-LOC\n\n1\thi\tO\n",
    ],
)
@pytest.mark.parametrize("name", ["a.conll", "a.txt"])
def test_conll_gives_a_row_a_sentence(read, content, name):
    table = read(content, name, labelled=True)
    assert table.column(table.index("tokens")) == [["#", "Oslo"], ["hi"]]
    assert table.column(table.index("tags")) == [["O", "B-LOC"], ["O"]]


@pytest.mark.parametrize("row", ["这部电影非常好看\t1\n", "1\t这部电影非常好看\n"])
def test_a_blank_row_does_not_make_chinese_sentences_conll(read, row):
    assert read(f"{row}{row}\n{row}", "a.txt", labelled=True).rows == [row.split()] * 3


def test_plain_text_is_one_text_a_line(read):
    assert read('text\n"a, b\n\nc\td\n', "a.txt").rows == [["text"], ['"a, b'], ["c\td"]]
    assert read(TABS, "a.txt", labelled=True).rows == ROWS


@given(st.lists(st.text('ab ,;\t"\n好', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=6))
def test_written_text_is_read_back(tmp_path, texts):
    write_csv(tmp_path / "out.csv", ["text", "score"], [[text, 0.5] for text in texts])
    assert read_table(tmp_path / "out.csv").column(0) == texts


def test_written_text_is_no_formula(tmp_path):
    write_csv(tmp_path / "out.csv", ["=a"], [["=1+1"], [" @x"], ["-- so"], ["-1"], [-2.5]])
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["'=a", "'=1+1", "' @x", "'-- so", "-1", "-2.5"]


@pytest.mark.parametrize(
    ("name", "columns", "rows"),
    [
        ("sst2/train.tsv", ["sentence", "label"], 6920),
        ("stsb/train.csv", ["1", "2", "3"], 5749),
        ("stsb/dev.csv", ["1", "2", "3"], 1500),
        ("wnut17/train.conll", ["tokens", "tags"], 3394),
        ("wnut17/dev.conll", ["tokens", "tags"], 1009),
    ],
)
def test_real_files_lose_no_row(shared_data, name, columns, rows):
    table = read_table(shared_data / name)
    assert (table.columns, len(table.rows)) == (columns, rows)
