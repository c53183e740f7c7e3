"""InternViT and InternVL's projector, against transformers' own InternVL with the same weights."""

import pytest
import torch
import torch.nn.functional as F
from transformers import InternVLModel

from tests.support.internlm import load
from tests.support.internvl import stock_tower, tiles, under
from tests.support.oracle import relative_error


@pytest.mark.parametrize("kind", ["vit", "vit_300m"])
@pytest.mark.parametrize(("int8", "tolerance"), [(None, 1e-4), ({}, 0.03)], ids=["float", "int8"])
def test_every_hidden_state_at_two_sizes(folder_of, kind, int8, tolerance, device):
    ours, stock = load(folder_of(kind), int8, device_map=device), stock_tower(folder_of(kind))
    for pixels in (tiles(), tiles(1, 42, 84)):
        actual, expected = ours(pixels.to(device), True), stock(pixels, output_hidden_states=True)
        assert max(map(relative_error, actual.hidden_states, expected.hidden_states)) < tolerance
        assert len(actual.hidden_states) == 4
        assert relative_error(ours(pixels.to(device)).pooler_output, expected.last_hidden_state[:, 0]) < tolerance


def test_the_authors_arguments(folder_of):
    model = load(folder_of("vit"), output_hidden_states=True, attn_implementation="eager")
    last, pooled, states = model(tiles(), None, False)
    assert torch.equal(last, states[-1]) and torch.equal(pooled, last[:, 0])
    assert torch.equal(model(pixel_embeds=states[0]).last_hidden_state, last)
    assert model(tiles(), False).hidden_states is None
    assert model(tiles(), output_attentions=True).attentions[0].shape == (3, 4, 17, 17)
    torch.testing.assert_close(load(folder_of("vit"))(tiles())[0], last, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "not NoneType"),
        ({"pixel_values": tiles()[0]}, r"shape \(3, 56, 56\)"),
        ({"pixel_values": tiles().permute(0, 2, 3, 1)}, r"\[tiles, 3, height, width\]"),
        ({"pixel_values": tiles().byte()}, "torch.uint8"),
        ({"pixel_values": tiles(0)}, "at least one tile"),
        ({"pixel_values": tiles(1, 13, 56)}, "14 x 14"),
        ({"pixel_embeds": torch.zeros(1, 17, 32)}, r"\[images, tokens, 64\]"),
    ],
)
def test_bad_pixels(folder_of, inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load(folder_of("vit"))(**inputs)


@pytest.mark.parametrize(("select_layer", "ps_version"), [(-1, "v2"), (-3, "V1"), (2, "v2")])
def test_features(folder_of, select_layer, ps_version, device):
    folder = folder_of("internlm2")
    states = stock_tower(folder, "vision_model.")(tiles(), output_hidden_states=True).hidden_states[select_layer]
    blocks = InternVLModel.pixel_shuffle(None, states[:, 1:].reshape(3, 4, 4, 64))
    x, mlp = (blocks if ps_version == "v2" else blocks.transpose(1, 2)).flatten(1, 2), under(folder, "mlp1.")
    x = F.linear(F.layer_norm(x, [256], mlp["0.weight"], mlp["0.bias"]), mlp["1.weight"], mlp["1.bias"])
    expected = F.linear(F.gelu(x), mlp["3.weight"], mlp["3.bias"])

    for int8, tolerance in ((None, 1e-4), ({}, 0.03)):
        model = load(folder, int8, select_layer=select_layer, ps_version=ps_version, device_map=device)
        assert relative_error(model.extract_feature(tiles()), expected) < tolerance
