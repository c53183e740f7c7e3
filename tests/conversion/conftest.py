import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


@pytest.fixture
def source_of(float_folder, tmp_path):
    """`source_of("llama")` is a copy that a test may change, with a tokenizer whose words are numbers."""

    def source(family="llama"):
        folder = shutil.copytree(float_folder(family), tmp_path / "float")
        words = Tokenizer(models.WordLevel({str(number): number for number in range(90)}, unk_token="0"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages }}").save_pretrained(folder)
        return folder

    return source
