import numpy as np
import pytest

from fastlm.text.corpus import Corpus, CorpusWriter
from fastlm.text.splitting import documents
from fastlm.training.batches import BertIds, SentencePairs, mask_tokens, random_windows, stream_windows

PAD, CLS, SEP, MASK = range(4)
VOCABULARY = BertIds(PAD, CLS, SEP, MASK, words=np.arange(4, 1000))


@pytest.fixture
def numbers(tmp_path):
    def build(text):
        with CorpusWriter(tmp_path / "corpus", 1000) as writer:
            writer.add([[*map(int, line.split())] for line in lines] for lines in documents(text))
            writer.end_document()
        return Corpus.open(tmp_path / "corpus")

    return build


def counting(stop):
    return " ".join(map(str, range(stop)))


def test_windows_are_consecutive_and_reach_both_ends(numbers):
    windows = random_windows(numbers(counting(10)), 200, 4, np.random.default_rng(0))
    assert (np.diff(windows) == 1).all()
    assert set(windows[:, 0]) == set(range(7))


def test_each_direction_continues_its_own_stream_from_step_to_step(numbers):
    corpus = numbers(counting(50))
    first, second = (stream_windows(corpus, 3, 20, seed=1, step=step) for step in (7, 8))
    assert (first[..., -1] == second[..., 0]).all()
    assert (np.diff(first[0]) % 50 == 1).all()
    assert (np.diff(first[1]) % 50 == 49).all()


@pytest.mark.parametrize("row", [[CLS, 9, SEP, PAD], [CLS, 5, 6, 7, 8, SEP]])
def test_a_short_text_has_one_word_chosen_and_never_a_special_token(row):
    ids = np.tile(row, (300, 1))
    inputs, labels = mask_tokens(ids, VOCABULARY, np.random.default_rng(0))
    assert ((labels != -100).sum(1) == 1).all()
    assert (labels[ids <= MASK] == -100).all()
    assert (inputs == ids)[labels == -100].all()


def test_masking_follows_the_papers_shares():
    random = np.random.default_rng(0)
    ids = random.integers(4, 1000, (4000, 30))
    inputs, labels = mask_tokens(ids, VOCABULARY, random)
    chosen = labels != -100
    assert chosen.mean() == pytest.approx(0.15, abs=0.002)
    assert (labels == ids)[chosen].all()
    assert (inputs == MASK)[chosen].mean() == pytest.approx(0.8, abs=0.01)
    assert (inputs == ids)[chosen].mean() == pytest.approx(0.1, abs=0.01)
    assert inputs.min() == MASK


@pytest.mark.parametrize(
    "text",
    ["10 11\n12\n13 14\n15", "10\n11 12\n\n20\n\n30 31\n32\n33", "10\n11\n\n" * 20 + "20\n21"],
    ids=["one document", "several", "repeated"],
)
def test_next_sentence_labels_are_true_and_balanced(numbers, text):
    batch = SentencePairs(numbers(text), VOCABULARY, 9).batch(100, np.random.default_rng(0))
    ids = np.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])
    assert batch["next_sentence_label"].sum() == 50
    assert ids.shape[1] <= 9
    assert (batch["attention_mask"] == (ids != PAD)).all()
    for row, types, label in zip(ids, batch["token_type_ids"], batch["next_sentence_label"], strict=True):
        middle, end = np.flatnonzero(row == SEP)
        assert np.flatnonzero(types).tolist() == list(range(middle + 1, end + 1))
        assert (row[middle + 1] == row[middle - 1] + 1) == (label == 0)


@pytest.mark.parametrize(
    "text", ["10 11\n\n12 13\n\n14", "10\n" * 30], ids=["one-line documents", "all alike"]
)
def test_a_corpus_without_pairs_says_why(numbers, text):
    with pytest.raises(ValueError, match="two or more different sentences"):
        SentencePairs(numbers(text), VOCABULARY, 16)
