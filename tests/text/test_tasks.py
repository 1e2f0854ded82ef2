import json

import pytest

from fastlm.text.tables import read_table
from fastlm.text.tasks.columns import infer_task
from fastlm.text.tasks.examples import read_examples, renamed


@pytest.fixture
def table(tmp_path):
    def table(content):
        is_json = not isinstance(content, str)
        path = tmp_path / ("data.jsonl" if is_json else "data.csv")
        path.write_text("\n".join(map(json.dumps, content)) if is_json else content)
        return read_table(path)

    return table


def targets(table, *arguments, **options):
    return [example.target for example in read_examples(infer_task(table, *arguments, **options), table)]


@pytest.mark.parametrize(
    ("content", "kind", "texts", "label", "labels"),
    [
        ("Label,Text\nNA,a\n01,b\nNone,c\n", "classification", ["Text"], "Label", ["NA", "None", "01"]),
        (
            "id,date,review,stars\n7,May,a,10\n9,June,b,2\n",
            "classification",
            ["review"],
            "stars",
            ["2", "10"],
        ),
        ("text,label,score\na,x,0.5\nb,y,0.7\n", "classification", ["text"], "label", ["x", "y"]),
        (",text,y\n0,a,1.0\n1,b,0.0\n", "classification", ["text"], "y", ["0.0", "1.0"]),
        ("Satz;Wert\nein Satz;1,5\nnoch einer;2\nder dritte;0,25\n", "regression", ["Satz"], "Wert", []),
        (
            "premise,hypothesis,label\na,b,yes\nc,d,no\n",
            "pairs",
            ["premise", "hypothesis"],
            "label",
            ["no", "yes"],
        ),
        ("text_b,text_a,label\na,b,x\nc,d,y\n", "pairs", ["text_a", "text_b"], "label", ["x", "y"]),
        ("A man.,A boy.,3.8\nA cat.,A dog.,1\nIt is.,So it is.,5\n", "similarity", ["1", "2"], "3", []),
        ("question,A,B,C,answer\nq,x,y,z,C\nr,x,y,,A\n", "choice", ["question"], "answer", ["A", "B", "C"]),
        ("prompt,choice1,choice2,label\nq,x,y,0\nr,x,y,1\n", "choice", ["prompt"], "label", ["0", "1"]),
        ("question,context,answer\nwho,it is I,I\n", "span", ["question", "context"], "answer", []),
        ([{"tokens": ["a", "b"], "ner_tags": [0, 1]}], "tagging", ["tokens"], "ner_tags", ["0", "1"]),
    ],
)
def test_the_task_and_its_columns_are_inferred(table, content, kind, texts, label, labels):
    task = infer_task(table(content))
    assert (task.kind, list(task.texts), task.label, list(task.labels)) == (kind, texts, label, labels)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,topic,sentiment\na,x,p\nb,y,n\n", "'topic' .*'sentiment' .*pass --label"),
        ("text,comment,review,label\na,b,c,p\nd,e,f,n\n", "'comment' .*pass --text"),
        ("text\na\nb\n", "pass --label"),
        ("question,answer,label\nwho,it is I,1\nwho,it rains,0\n", "may be a pair.*pass --text"),
        ("tokens,tags\n['a' 'b'],[1 0]\n['c'],[0]\n", "line 2: .*lists written as text.*JSON Lines"),
        ("text,score\n" + "".join(f"a,{7 * n}\n" for n in range(20)), "20 different .*--task regression"),
        ("text,label\na,x\nb,x\n", "one value"),
        ("text,label\na,x\nb,\nc,y\n", "line 3: column 'label' is empty"),
        ("text,label\na,x\n,y\n", "line 3: a text is missing"),
        ("sentence1,sentence2,label\n,a,x\n,b,y\n", "line 2: a text is missing"),
        ("text,label\na,pos\nb,neg\nc,Pos\n", "line 4: the label 'Pos' is nearly 'pos'.*--task"),
        ("text,label\na,1\nb,0\nc,1\nTotal,2\n", "line 5: .*totals"),
        ("text,score\na,1.5\nb,2.5\nc,NA\n", "line 4: 'NA' is not a number"),
        ("text;score\na;1,234\nb;2,500\nc;7\n", "line 2: '1,234' is ambiguous"),
        ("question,A,B,C,answer\nq,x,y,z,C\nr,x,y,,C\n", "line 3: the label 'C' is not one of"),
        ("prompt,choice1,choice2,label\nq,x,y,1\n", "from 0 or 1"),
        ("question,context,answer\nwho,it is I,you\n", "line 2: the answer 'you' is not in the context"),
        (
            [{"tokens": ["a", "b"], "tags": ["O", "X"]}, {"tokens": ["a"], "tags": ["O", "O"]}],
            "line 2: 1 words",
        ),
        ([{"text": "a", "labels": ["x", "y"]}], "line 1: .*not one value"),
    ],
)
def test_a_doubt_names_what_was_found_and_the_remedy(table, content, message):
    with pytest.raises(ValueError, match=message):
        targets(table(content))


def test_options_settle_doubts(table):
    assert targets(table("text,label\na,x\nb,X\n"), "classification") == [1, 0]
    assert targets(table("text,topic,sentiment\na,x,p\nb,y,n\n"), label="SENTIMENT") == [1, 0]
    assert targets(table("text,stars\na,1\nb,5\n"), "regression") == [1.0, 5.0]
    assert targets(table("text,tags\na b,X O\n"), "tagging") == [[1, 0]]
    assert targets(table("text,p,q,label\na,x,y,y\nb,x,y,x\n"), choices=["p", "q"]) == [1, 0]


@pytest.mark.parametrize(
    "answers", [{"text": ["to"], "answer_start": [9]}, [{"text": "to", "answer_start": 9}]], ids=str
)
def test_an_answer_is_found_at_its_start(table, answers):
    rows = [{"question": "q", "context": "to be or to go", "answers": x} for x in (answers, [], {"text": []})]
    assert targets(table(rows)) == [[(9, 11)], [], []]


def test_an_answer_without_a_start_is_a_whole_word_if_it_can_be(table):
    rows = "question,context,answer\nq,looking at a king,king\nq,1950 had 5,5\nq,他是国王吗,国王\n"
    assert targets(table(rows)) == [[(13, 17)], [(9, 10)], [(2, 4)]]


def test_another_file_is_read_by_the_training_files_columns_and_labels(table):
    task, columns = infer_task(table("text,label\na,0\nb,1\n")), ["text", "label"]
    for other in map(table, ["LABEL,Text\n1,c\n", "c,1\n"]):
        assert read_examples(renamed(task, other, columns), other) == [(("c",), (), 1)]
    with pytest.raises(ValueError, match="line 2: the label '2' is not among"):
        read_examples(task, table("text,label\nc,2\n"))


@pytest.mark.parametrize(
    ("name", "kind", "labels"),
    [
        ("sst2/train.tsv", "classification", 2),
        ("stsb/train.csv", "similarity", 0),
        ("wnut17/train.conll", "tagging", 13),
    ],
)
def test_real_files_need_no_option(shared_data, name, kind, labels):
    table = read_table(shared_data / name)
    task = infer_task(table)
    assert (task.kind, len(task.labels), len(read_examples(task, table))) == (kind, labels, len(table.rows))
