from hypothesis import given
from hypothesis import strategies as st

from fastlm.text.splitting import documents, pieces


def test_blank_lines_end_documents_and_lines_and_punctuation_end_sentences():
    text = '\nHe said "Go." It is 3.5 m!\nNo stop\n \n\n气和玉烛，睿化。缇管？\n'
    assert documents(text) == [['He said "Go."', "It is 3.5 m!", "No stop"], ["气和玉烛，睿化。", "缇管？"]]


@given(st.lists(st.text("ab。 \n", max_size=9)))
def test_pieces_lose_nothing(blocks):
    assert "".join(pieces(blocks)) == "".join(blocks)


def test_pieces_end_with_lines_or_else_with_words_or_sentences():
    blocks = ["a", "b c \n\nd e", "f g h", "一。二", "三"]
    assert list(pieces(blocks)) == ["ab c", " \n\nd ef g", " h一。", "二三", ""]
