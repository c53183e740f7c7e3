"""Real image models on real photos against float32, for benchmarks/accuracy_vision.py and tests/test_accuracy.py."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers as t
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from benchmarks import quality
from hf_w8a8 import W8A8Config


def _float_and_int8(auto, name, **options):
    return [
        auto.from_pretrained(name, dtype=torch.float32, quantization_config=q) for q in (None, W8A8Config(**options))
    ]


@torch.no_grad()
def classify():
    """ViT: the mean cosine of its last hidden states, its classes, and the float model's."""
    inputs = t.ViTImageProcessorPil.from_pretrained(quality.VIT)(quality.pictures(), return_tensors="pt")
    states, classes = [], []
    for model in _float_and_int8(t.AutoModelForImageClassification, quality.VIT):
        states.append(hidden := model.vit(**inputs).last_hidden_state)
        classes.append([model.config.id2label[index] for index in model.classifier(hidden[:, 0]).argmax(1).tolist()])
    return quality.mean_cosine(*(hidden.flatten(0, 1) for hidden in states)), classes[1], classes[0]


class Description(NamedTuple):
    cosine: float  # of the tower's last hidden states
    divergence: float  # KL for a token of the float model's answer, in 1e-3 nats
    same_top_token: float
    answer: str
    float_answer: str


@torch.no_grad()
def describe(pictures, tokens, **options):
    """SmolVLM from end to end, with each photo as one tile."""
    # Without torchvision, `AutoProcessor` of transformers 5.17 does not find this class.
    for_images = Idefics3ImageProcessorPil.from_pretrained(quality.SMOLVLM, do_image_splitting=False)
    tokenizer = t.AutoTokenizer.from_pretrained(quality.SMOLVLM)
    processor = t.Idefics3Processor(for_images, tokenizer, image_seq_len=64, chat_template=tokenizer.chat_template)
    models = _float_and_int8(t.AutoModelForImageTextToText, quality.SMOLVLM, **options)
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is in this photo?"}]}]
    prompt = processor.apply_chat_template(question, add_generation_prompt=True)
    for picture in pictures:
        inputs = processor(text=prompt, images=[picture], return_tensors="pt")
        start, pixels = inputs.input_ids.shape[1], inputs.pixel_values
        sequences = [model.generate(**inputs, max_new_tokens=tokens, do_sample=False) for model in models]
        expected, actual = (
            model(sequences[0], pixel_values=pixels).logits[0, start - 1 : -1].double().log_softmax(-1)
            for model in models
        )
        yield Description(
            quality.mean_cosine(*(model.model.vision_model(pixels[0])[0][0] for model in models)),
            1000 * F.kl_div(actual, expected, log_target=True, reduction="batchmean").item(),
            (actual.argmax(-1) == expected.argmax(-1)).double().mean().item(),
            *(processor.decode(ids[0, start:], skip_special_tokens=True).strip() for ids in reversed(sequences)),
        )
