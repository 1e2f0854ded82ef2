import pytest

from fastlm.text.files import read_text


@pytest.mark.parametrize(
    ("saved", "encoding"),
    [
        ("one\n词\n".encode(), "utf-8"),
        ("\ufeffone\r\n词\r\n".encode(), "utf-8"),
        ("one\r词\r".encode(), "utf-8"),
        ("one\r\n词\r\n".encode("gbk"), "gbk"),
        ("one\r\n词\r\n".encode("utf-16"), "utf-16"),
    ],
)
def test_files_as_people_save_them_give_the_clean_text(tmp_path, saved, encoding):
    (tmp_path / "a.txt").write_bytes(saved)
    assert read_text(tmp_path / "a.txt", encoding) == "one\n词\n"


@pytest.mark.parametrize(
    ("saved", "encoding", "message"),
    [
        (b"one\r\n" * 5000 + "词".encode("gbk"), "utf-8", r"a\.txt, line 5001: not utf-8.*--encoding"),
        ("one".encode("utf-16-le"), "utf-8", r"a\.txt, line 1: .*binary.*--encoding"),
        ("one".encode("utf-16-le"), "utf-16", r"a\.txt, line 1: not utf-16"),
        (b"", "utf-8", r"a\.txt is empty"),
        ("\ufeff \r\n".encode(), "utf-8", r"a\.txt is empty"),
        (b"one", "klingon", "--encoding klingon"),
    ],
    ids=["gbk", "zero bytes", "no mark", "empty", "blank", "unknown encoding"],
)
def test_unreadable_files_are_refused_with_the_cause(tmp_path, saved, encoding, message):
    (tmp_path / "a.txt").write_bytes(saved)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "a.txt", encoding)
