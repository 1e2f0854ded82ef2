import tracemalloc
from pydoc_data.topics import topics

import pytest

from fastlm.text.corpus import Corpus, CorpusWriter
from fastlm.text.source import Source
from fastlm.text.splitting import documents
from fastlm.training.objectives import OBJECTIVES
from fastlm.training.recipes import choose
from tests.training.tiny import options


def objective(kind, source):
    recipe = choose(kind, None, False, options(kind))
    return OBJECTIVES[kind](recipe, OBJECTIVES[kind].tokenizer_files(source, recipe, None))


def test_a_corpus_keeps_tokens_boundaries_counts_and_rare_words(tmp_path):
    with CorpusWriter(tmp_path / "c", 4, rare_words=True) as writer:
        writer.add([[[1, 2], []], [], [[3]]])
        writer.add([[[writer.spell("词"), 1], [writer.spell("rare")]]])
        writer.end_document()
    corpus = Corpus.open(tmp_path / "c")
    assert corpus.tokens.tolist() == [1, 2, 3, 4, 1, 5]
    assert (corpus.boundaries.tolist(), corpus.document_starts.tolist()) == ([3, 5], [0, 2, 6])
    assert corpus.counts.tolist() == [0, 2, 1, 1]
    assert [corpus.rare_word(token) for token in (4, 5)] == ["词", "rare"]


@pytest.mark.parametrize("kind", OBJECTIVES)
def test_streaming_gives_the_corpus_of_the_whole_text(tmp_path, kind):
    source = Source.of_texts(["".join(topics.values())[:120_000]])
    writer, (pieces,) = objective(kind, source), map(list, source.kept())
    assert len(pieces) > 2
    writer.write([pieces], tmp_path / "streamed")
    writer.write([["".join(pieces)]], tmp_path / "whole")
    streamed, whole = (Corpus.open(tmp_path / name) for name in ("streamed", "whole"))
    assert (streamed.tokens.clip(max=writer.vocab_size) == whole.tokens.clip(max=writer.vocab_size)).all()
    assert streamed.document_starts.tolist() == whole.document_starts.tolist()
    assert len(whole.document_starts) - 1 == (1 if kind == "gpt" else len(documents("".join(pieces))))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", OBJECTIVES)
def test_memory_does_not_grow_with_the_text(tmp_path, kind):
    writer, peaks = objective(kind, Source.of_texts([topics["calls"]])), []
    for megabytes in (2, 5):
        (tmp_path / "text").write_text(topics["calls"] * (megabytes * 10**6 // len(topics["calls"])))
        tracemalloc.start()
        writer.write(Source.of_files([tmp_path / "text"], "utf-8").kept(), tmp_path / str(megabytes))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 10**6
