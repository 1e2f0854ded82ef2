"""Real checkpoints from the Hub, against transformers and the published figures."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import fastlm
from benchmarks import quality_inference as quality

pytestmark = pytest.mark.exhaustive
TEXTS = [
    "My name is Wolfgang Schmidtke and I live in New York.",
    "A dull, naïve film from São Paulo.",
    "Superb!",
]


def _theirs(kind, name, *texts):
    inputs = transformers.AutoTokenizer.from_pretrained(name)(*texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        return inputs, getattr(transformers, kind).from_pretrained(name)(**inputs)


def test_minilm_pools_normalises_and_cuts_as_its_files_say():
    lm, (inputs, out) = fastlm.load(quality.MINILM), _theirs("AutoModel", quality.MINILM, TEXTS)
    expected = F.normalize((out.last_hidden_state * inputs.attention_mask[..., None]).sum(1))
    torch.testing.assert_close(lm.embed(TEXTS), expected, rtol=0, atol=1e-5)
    with pytest.warns(UserWarning, match="1 text was cut to the model's limit of 256"):
        torch.testing.assert_close(*lm.embed(["cat " * 254, "cat " * 300]))


def test_gpt2s_greedy_text():
    generator = transformers.pipeline("text-generation", quality.GPT2)
    found = generator(
        TEXTS, max_new_tokens=20, do_sample=False, return_full_text=False, clean_up_tokenization_spaces=False
    )
    assert fastlm.load(quality.GPT2).generate(TEXTS, 20) == [result["generated_text"] for (result,) in found]


def test_entities():
    name = "dslim/bert-base-NER"
    expected = transformers.pipeline("ner", name, aggregation_strategy="first")(TEXTS)
    for ours, theirs in zip(fastlm.load(name).predict(TEXTS), expected, strict=True):
        assert [(x.label, x.start, x.end, x.score) for x in ours] == [
            (x["entity_group"], x["start"], x["end"], pytest.approx(x["score"], abs=1e-4)) for x in theirs
        ]


def test_sentiment():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = transformers.pipeline("text-classification", name)(TEXTS)
    found = [(x.label, x.score) for x in fastlm.load(name).predict(TEXTS)]
    assert found == [(x["label"], pytest.approx(x["score"], abs=1e-5)) for x in expected]


def test_relevance_of_pairs():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Where does Wolfgang live?"
    _, out = _theirs("AutoModelForSequenceClassification", name, [query] * 3, TEXTS)
    scores = [result.score for result in fastlm.load(name).predict([(query, text) for text in TEXTS])]
    assert scores == pytest.approx(out.logits[:, 0].tolist(), abs=1e-4)


def test_answers_in_short_and_long_contexts():
    name, question = "distilbert/distilbert-base-cased-distilled-squad", "Where does Wolfgang live?"
    inputs, out = _theirs("AutoModelForQuestionAnswering", name, question, TEXTS[0])
    expected = (
        inputs.token_to_chars(out.start_logits.argmax()).start,
        inputs.token_to_chars(out.end_logits.argmax()).end,
    )
    short, long = fastlm.load(name).predict(
        [(question, TEXTS[0]), (question, "It rained. " * 250 + TEXTS[0])]
    )
    assert (short.start, short.end) == expected
    assert (long.text, long.start) == ("New York", short.start + 2750)


@pytest.mark.parametrize("name", [quality.BERT, "FacebookAI/roberta-base"])
def test_fill_and_correct(name):
    lm, filler = fastlm.load(name), transformers.pipeline("fill-mask", name)
    expected = filler(f"Paris is the {filler.tokenizer.mask_token} of France.")
    (found,) = lm.fill("Paris is the [MASK] of France.")
    assert [(x.text, x.score) for x in found] == [
        (x["token_str"].strip(), pytest.approx(x["score"], abs=1e-4)) for x in expected
    ]
    mended = lm.correct("I want to by a new car. She drank a glass of mlik.")
    assert mended.text == "I want to buy a new car. She drank a glass of milk."


@pytest.mark.parametrize("name", quality.APPLES)
def test_the_fruit_and_the_company_lie_apart(name):
    fruit, company, across = quality.apple_similarities(name).values()
    assert min(fruit, company) > across


@pytest.mark.usefixtures("shared_data")
def test_int8_costs_minilm_at_most_half_a_point():
    assert quality.stsb_spearman("int8") >= quality.stsb_spearman("float32") - 0.5


def test_int8_adds_at_most_a_hundredth_to_gpt2s_perplexity(shared_data):
    text = (shared_data / "text" / "wiki.test.raw").read_text("utf-8")[:4000]
    exact, rounded = (fastlm.load(quality.GPT2, "cpu", dtype).perplexity(text) for dtype in (None, "int8"))
    assert rounded <= 1.01 * exact
