import pytest

import fastlm
from tests.training.finetune.toys import tune

MODELS = pytest.mark.parametrize("kind", ["bert", "gpt", "elmo"])


def learned(base, task, folder, metric, **options):
    """The saved model, once its task was inferred and its held-out score is high."""
    report = tune(base, task, folder, **options)
    assert report.task.kind == task
    assert report.after[metric] > 0.9
    return fastlm.load(report.folder.rename(folder / "moved"))


@MODELS
def test_classification_gives_the_users_labels(base, kind, tmp_path):
    lm = learned(base(kind), "classification", tmp_path, "accuracy")
    assert [x.label for x in lm.predict(["it was great", "so awful", "the superb film"])] == [
        "01",
        "NA",
        "01",
    ]
    assert lm.predict("it was great").score > 0.8
    assert sum(lm.predict("").scores.values()) == pytest.approx(1)
    assert lm.predict([]) == []
    with pytest.raises(ValueError, match="trained on single texts"):
        lm.predict([("it", "was")])


@MODELS
def test_regression_gives_the_users_units(base, kind, tmp_path):
    lm = learned(base(kind), "regression", tmp_path, "pearson")
    assert [x.score for x in lm.predict(["it was great", "so awful"])] == pytest.approx([1500, 1000], abs=100)


@MODELS
def test_pairs_keep_their_order(base, kind, tmp_path):
    lm = learned(base(kind), "pairs", tmp_path, "accuracy", steps=120)
    found = lm.predict([("it was awful", "so very great"), ("so very great", "it was awful")])
    assert [x.label for x in found] == ["yes", "no"]
    with pytest.raises(ValueError, match="pairs of texts"):
        lm.predict(["it was", "so"])


@MODELS
def test_similarity(base, kind, tmp_path):
    lm = learned(base(kind), "similarity", tmp_path, "pearson", steps=60)
    high, one, other = lm.predict(
        [("so great", "it superb"), ("so great", "it awful"), ("it awful", "so great")]
    )
    assert high.score > one.score + 0.5
    if kind == "gpt":  # it sums both orders
        assert one.score == pytest.approx(other.score, abs=1e-5)


@MODELS
def test_choice_among_two_or_three(base, kind, tmp_path):
    lm = learned(base(kind), "choice", tmp_path, "accuracy")
    two, three = lm.predict(
        [("the film", ["so awful", "so great"]), ("the film", "so awful", "it boring", "so great")]
    )
    assert (two.label, three.label) == ("B", "C")
    assert sum(two.scores.values()) == pytest.approx(1)
    assert list(two.scores) == ["A", "B"]


@MODELS
def test_tagging_gives_entities_in_text_of_any_length(base, kind, tmp_path):
    lm = learned(base(kind), "tagging", tmp_path, "f1", steps=60, max_length=10)
    (entity,) = lm.predict("it was  New Lima then")
    assert (entity.label, entity.text, entity.start, entity.end) == ("city", "New Lima", 8, 16)
    assert [x.text for x in lm.predict("the film was so " * 10 + "Oslo then")] == ["Oslo"]
    assert lm.predict(["", ["so", "Lima"]])[0] == []


def test_answer_spans(base, tmp_path):
    lm = learned(base("bert"), "span", tmp_path, "exact_match", steps=60)
    assert lm.predict([("where", "it was New Oslo then")])[0].text == "New Oslo"


@pytest.mark.exhaustive
@MODELS
def test_the_defaults_learn(base, kind, tmp_path):
    learned(
        base(kind), "classification", tmp_path, "accuracy", steps=None, learning_rate=None, precision=None
    )
