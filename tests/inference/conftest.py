"""Folders with tiny random models and real tokenizers, written by transformers."""

import functools

import pytest

from tests.inference import tiny


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """From an architecture's name to its folder, transformers' model and transformers' tokenizer."""
    return functools.cache(lambda name, **options: tiny.save(name, tmp_path_factory.mktemp(name), **options))
