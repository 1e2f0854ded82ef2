"""CoNLL: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from itertools import groupby
from statistics import median

from fastlm.text.tables.table import Table, brief, numbered

_REMARK = re.compile(r"-DOCSTART-|# [^\t]*(=|\s\S+\s\S+\s\S+\s)[^\t]*$|# new(doc|par)")
_POSITION = re.compile(r"\d+([-.]\d+)?")
_ENTITY_TAG = re.compile(r"\t[BI]-\w+ *$", re.MULTILINE)
_LONGEST_USUAL_WORD = 7  # characters; Chinese sentences hold no space either
_UNIVERSAL_WIDTH, _UNIVERSAL_TAG = 10, 3  # CoNLL-U, and its part of speech


def read_conll(path: str, text: str) -> Table:
    """A row a sentence, each cell a list. The columns "tokens" and "tags" are the usual choice."""
    blocks = _blocks(text)
    if not blocks:
        raise ValueError(f"{path} has no rows")
    width = Counter(len(fields) for block in blocks for _, fields in block).most_common(1)[0][0]
    for number, fields in (line for block in blocks for line in block):
        if len(fields) != width:
            raise ValueError(f"{path}, line {number}: {brief(fields)} lacks the usual {width} fields")
    firsts = (fields[0] for block in blocks for _, fields in block)
    counted = width > 2 and all(map(_POSITION.fullmatch, firsts))
    if counted:  # "1-2" and "1.1" stand beside the sentence's words
        blocks = [[line for line in block if line[1][0].isdecimal()] or block for block in blocks]
    columns = numbered(width)
    columns[_UNIVERSAL_TAG if counted and width == _UNIVERSAL_WIDTH else -1] = "tags"
    columns[int(counted)] = "tokens"
    rows = [[[fields[index] for _, fields in block] for index in range(width)] for block in blocks]
    return Table(path, columns, rows, [block[0][0] for block in blocks])


def looks_like_conll(text: str) -> bool:
    """Whether there are several blocks, whose lines start and end with something like a word."""
    blocks = _blocks(text)
    lines = [fields for block in blocks for _, fields in block]
    if len(blocks) < 2 or len({len(fields) for fields in lines}) > 1 or len(lines[0]) < 2:
        return False
    ends = ([fields[index] for fields in lines] for index in (0, -1))
    return all(" " not in "".join(end) and median(map(len, end)) <= _LONGEST_USUAL_WORD for end in ends)


def tags_entities(text: str) -> bool:
    """Whether what is named a TSV is CoNLL after all."""
    return bool(_ENTITY_TAG.search(text)) and looks_like_conll(text)


def _blocks(text: str) -> list[list[tuple[int, list[str]]]]:
    lines = [(n, _fields(line)) for n, line in enumerate(text.split("\n"), 1) if not _REMARK.match(line)]
    return [list(block) for filled, block in groupby(lines, lambda line: bool(line[1])) if filled]


def _fields(line: str) -> list[str]:
    line = line.strip(" \t")
    return re.split(r" *\t[ \t]*" if "\t" in line else " +", line) if line.strip() else []
