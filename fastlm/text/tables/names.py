"""The names that people give to columns, folded as `table.fold` does."""

import re

TEXT = re.compile(
    r"(texts?|sentences?|sent|question|query|review|comment|tweet|message|content|body|document|utterance"
    r"|premise|hypothesis|passage|context|paragraph|prompt|input|startphrase|文本|句子|评论|内容|问题)[12ab]?"
)
LABEL = re.compile(
    r"(gold)?labels?|class|category|target|sentiment|polarity|intent|topic|score|similarity|rating|stars"
    r"|isduplicate|answerkey|标签|类别|分类|情感|分数|得分"
)
IDENTIFIER = re.compile(r"(row|pair|q|gu|uu)?id[12x]?|index|no|unnamed0|编号|序号")
WORDS = re.compile(r"tokens|words")
TAGS = re.compile(r"(ner|pos)?tags|labels|ner|upos")
CHOICE = re.compile(r"(choice|option|ending|sol|answer|选项)(\d+|[a-h])|choices|options|endings|[a-h]")
QUESTION = re.compile(r"question|query|问题")
CONTEXT = re.compile(r"context|passage|paragraph|document|text|文本")
ANSWER = re.compile(r"answers?|answertext|答案")
REPLY = re.compile(r"answer|response|reply|completion|答案|回答|回复")
ANSWER_START = re.compile(r"answerstart")
SECOND_TEXT = re.compile(r"hypothesis|context|passage|\w+[2b]")
TOTAL = re.compile(r"(grand)?total|sum|合计|总计")  # these begin a spreadsheet's last row

KNOWN = (TEXT, LABEL, IDENTIFIER, WORDS, TAGS, ANSWER, ANSWER_START)
