"""Would towers and speech encoders gain from smoothing on noise? Real weights in float32 on the CPU.

python -m benchmarks.accuracy_synthetic SPEECH.wav. Needs scikit-image.
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import AutoFeatureExtractor, AutoModel

from benchmarks import quality
from benchmarks.common import header, row, start
from hf_w8a8 import W8A8Config, quantize
from hf_w8a8.calibration import smoothing, streaming
from hf_w8a8.calibration.recipe import Recipe
from hf_w8a8.selection import rules


class OnInputs(smoothing.Smoother):
    """The default's divisors, from other inputs than tokens."""

    def __init__(self, model, planned, inputs):
        super().__init__(model, planned, folds_exactly=False)
        self._blank, self._inputs = streaming.blank_copy(model), inputs

    def measure(self, model, energies, device):
        model(**self._inputs)


def smoothed(original, inputs):
    model = copy.deepcopy(original)
    layers = rules.linear_layers(model)
    planned = layers.keys() - rules.float_reasons(model, W8A8Config()).keys()
    recipe = Recipe(True, OnInputs(model, planned, inputs).run(streaming.reader_of(model), torch.device("cpu")))
    for name in planned:
        recipe.convert(name, layers[name], layers[name].weight)
    return model


def noisy_images():
    """With as much contrast at each scale, as photographs have."""
    scales = [F.interpolate(torch.randn(2, 3, side, side), 224, mode="bilinear") for side in (3, 7, 14, 28, 56, 112)]
    return {"pixel_values": sum(scales) / 2}


def compare(name, model, real, noise):
    expected = quality.hidden_states(model, real)
    variants = quantize(copy.deepcopy(model), W8A8Config(smooth=False)), smoothed(model, noise), smoothed(model, real)
    row(name, *(1000 * (1 - quality.mean_cosine(quality.hidden_states(each, real), expected)) for each in variants))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", help="a mono WAV file of some seconds")
    rate, samples = wavfile.read(parser.parse_args().speech)
    speech = resample_poly(samples / abs(samples).max(), 16000, rate)
    start("cpu")
    header("One less the mean cosine to float32, in 1e-3", "", "not smoothed", "on noise", "on the very inputs")
    for name in (quality.DINOV2, quality.VIT):
        compare(name, AutoModel.from_pretrained(name), quality.photos(), noisy_images())
    for name in ("openai/whisper-base", "facebook/wav2vec2-base-960h"):
        extract, model = AutoFeatureExtractor.from_pretrained(name), AutoModel.from_pretrained(name)
        sounds = (
            speech,
            (
                0.1
                * torch.randn(len(speech))
                * torch.rand(len(speech) // 1600 + 1).repeat_interleave(1600)[: len(speech)]
            ).numpy(),
        )
        real, noise = (dict(extract(sound, sampling_rate=16000, return_tensors="pt")) for sound in sounds)
        compare(name, model.encoder if "whisper" in name else model, real, noise)
