import pytest
import torch
import transformers

import fastlm
from fastlm.inference import TruncationWarning
from fastlm.inference.heads import entities
from fastlm.inference.words import split_words
from tests.inference.tiny import LIMIT, LONG, TEXTS, run
from tests.models.oracle import assert_close

TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")


@pytest.mark.parametrize(
    ("family", "options", "squash"),
    [
        ("Bert", {"labels": ("no", "yes", "NA")}, lambda x: x.softmax(0)),
        ("Bert", {"labels": ("a", "b"), "problem_type": "multi_label_classification"}, torch.sigmoid),
        ("Bert", {"labels": ("relevance",)}, lambda x: x),
        ("Roberta", {"labels": ("no", "yes"), "type_vocab_size": 1}, lambda x: x.softmax(0)),
        ("GPT2", {"labels": ("no", "yes")}, lambda x: x.softmax(0)),
    ],
)
def test_texts_and_pairs_are_cut_and_scored_as_in_transformers(saved, family, options, squash):
    theirs = saved(f"{family}ForSequenceClassification", **options)
    lm, cutting = fastlm.load(theirs.folder), {"truncation": True, "max_length": LIMIT}
    pairs = [("the cat", "dogs"), ("a", LONG), (LONG, "dog"), (LONG, LONG + "cat"), (LONG + "cat", LONG)]
    for inputs, cut in (([*TEXTS[:2], LONG], 1), (pairs, 4)):
        with pytest.warns(TruncationWarning) as caught:
            results = lm.predict(inputs)
        assert [warning.message.count for warning in caught] == [cut]
        for text, result in zip(inputs, results, strict=True):
            scores = squash(run(theirs, *([text] if isinstance(text, str) else text), **cutting).logits[0])
            assert_close(torch.tensor(list(result.scores.values())), scores)
            assert result.label == options["labels"][scores.argmax()]
            assert result.score == result.scores[result.label]


def test_entities_equal_the_pipelines(saved):
    theirs = saved("BertForTokenClassification", labels=TAGS)
    tagger = transformers.pipeline(
        "ner", theirs.model, tokenizer=theirs.tokenizer, aggregation_strategy="first"
    )
    ours = [entity for found in fastlm.load(theirs.folder).predict(TEXTS) for entity in found]
    expected = [entity for found in tagger(TEXTS) for entity in found]
    assert len(expected) > 3
    assert [(x.label, x.start, x.end) for x in ours] == [
        (x["entity_group"], x["start"], x["end"]) for x in expected
    ]
    assert [x.score for x in ours] == pytest.approx([x["score"] for x in expected], abs=1e-5)


def test_a_long_text_is_tagged_to_its_end(saved):
    lm = fastlm.load(saved("BertForTokenClassification", labels=("NOUN", "VERB")).folder)
    long, empty, given = lm.predict([LONG, " ", ["the cat", "\x00", "sat"]])
    assert "".join(LONG[entity.start : entity.end] for entity in long) == LONG.replace(" ", "")
    assert (empty, [entity.text for entity in given]) == ([], ["the cat", "sat"])


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-X B-X O I-X", ["a b", "c", "e"]),
        ("I-X I-Y I-Y O O", ["a", "b c"]),
        ("S-X B-X E-X I-X U-X", ["a", "b c", "d", "e"]),
        ("B-X L-X NOUN NOUN -LRB-", ["a b", "c", "d", "e"]),
    ],
)
def test_tags_join_into_entities(tags, expected):
    assert [x.text for x in entities(split_words(["a b c d e"])[0], torch.eye(5), tags.split())] == expected


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_the_answer_is_the_best_span_of_the_context(saved, family):
    theirs, pair = saved(f"{family}ForQuestionAnswering"), ("where?", "the cat the cat the")
    encoding, out = theirs.tokenizer(*pair, return_offsets_mapping=True), run(theirs, *pair)
    inside = [n for n, owner in enumerate(encoding.sequence_ids()) if owner == 1]
    starts, ends = out.start_logits[0, inside].softmax(0), out.end_logits[0, inside].softmax(0)
    score, first, last = max((starts[i] * ends[j], i, j) for j in range(len(inside)) for i in range(j + 1))
    found, _ = fastlm.load(theirs.folder).predict([pair, ("a", LONG)])
    assert found.text == " ".join(pair[1].split()[first : last + 1]) == pair[1][found.start : found.end]
    assert found.score == pytest.approx(float(score), rel=1e-4)


def test_an_answer_is_found_in_any_window(saved):
    lm = fastlm.load(saved("BertForQuestionAnswering").folder)
    with torch.no_grad():
        for name, parameter in lm.model.named_parameters():
            parameter.mul_("norm" in name)
        lm.model.tokens.weight[lm.tokenizer.token_to_id("苹"), 0] = lm.model.task_head.weight[:, 0] = 1
    contexts = [LONG[:place] + "苹" + LONG[place:] for place in (0, 42, 126, len(LONG))]
    found = lm.predict([("where is 苹?", context) for context in contexts])
    assert [(x.text, x.start) for x in found] == [("苹", context.index("苹")) for context in contexts]


@pytest.mark.parametrize(
    ("architecture", "inputs", "message"),
    [
        ("BertForQuestionAnswering", ("where", "here"), "pairs"),
        ("BertForQuestionAnswering", [(LONG, "here")], "question 1 leaves too few"),
        ("BertForQuestionAnswering", [("where", " ")], "context of question 1 is empty"),
        ("BertForSequenceClassification", ["a", ("b", "c")], "or a list of pairs"),
        ("GPT2ForSequenceClassification", ["a", ""], "text 2 is empty"),
    ],
)
def test_input_that_the_head_cannot_take_is_refused(saved, architecture, inputs, message):
    with pytest.raises(ValueError, match=message):
        fastlm.load(saved(architecture).folder).predict(inputs)
