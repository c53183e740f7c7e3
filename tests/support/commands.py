"""Runs `hf-w8a8` in this process, on tiny chat models whose words are w0, w1 and so on."""

import json

import torch
import transformers as t
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

from hf_w8a8_cli.app import app
from tests.support.models import DECODER
from tests.support.models import llava as llava_config

WORDS = ["<pad>", "<s>", "</s>", "system", "user", "assistant", *(f"w{number}" for number in range(89)), "<image>"]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {% if message.content is string %}{{ message.content }} "
    "{% else %}{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }} {% endfor %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
)


def invoke(*arguments, input=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input=input, catch_exceptions=False)


def results(*arguments, input=None):
    """The lines of JSON of a run that must succeed."""
    done = invoke(*arguments, "--json", input=input)
    assert done.exit_code == 0, done.output
    return list(map(json.loads, done.stdout.splitlines()))


def error_of(*arguments, input=None):
    """The message of a run that must fail."""
    done = invoke(*arguments, "--json", input=input)
    assert done.exit_code == 1, done.output
    message = json.loads(done.stdout)["error"]
    assert done.stderr.endswith(f"Error: {message}\n") and "\n" not in message
    return message


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    special |= {
        "extra_special_tokens": {"image_token": "<image>"},
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return t.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE, **special)


def chat_model(kind="llama", **fields):
    """Its weights are large, so that answers depend on the whole prompt, and on rounding."""
    torch.manual_seed(0)
    config = t.AutoConfig.for_model(kind, **DECODER | {"initializer_range": 0.2} | fields)
    return t.AutoModelForCausalLM.from_config(config).eval()


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def answer(model, prompt, new_tokens=8):
    """Greedy, for a prompt that is spelled out."""
    words = tokenizer()
    inputs = words(prompt, return_tensors="pt").to(model.device)
    ids = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)[0, inputs.input_ids.shape[1] :]
    return words.decode(ids, skip_special_tokens=True)


def llava(folder):
    """Saves a model of images and text. Returns its processor."""
    config = llava_config()
    config.text_config.initializer_range = 0.2
    t.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    images = t.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    patches = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    processor = t.LlavaProcessor(images, tokenizer(), chat_template=TEMPLATE, **patches)
    processor.save_pretrained(folder)
    return processor
