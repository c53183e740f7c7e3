import contextlib
from types import SimpleNamespace


@contextlib.contextmanager
def traced(model):
    """Gives the `input_ids`, `attention_mask`, `options` and `output` of the model's last `generate`."""
    call, generate = SimpleNamespace(), model.generate

    def spy(pixel_values, input_ids, attention_mask, **options):
        call.input_ids, call.attention_mask, call.options = input_ids, attention_mask, options
        call.output = generate(pixel_values, input_ids, attention_mask, **options)
        return call.output

    model.generate = spy
    try:
        yield call
    finally:
        del model.generate
