"""`hf-w8a8 eval`: lm-evaluation-harness's own command, on a model in INT8."""

import importlib.util
import sys
from typing import Any

from hf_w8a8.quantizer.summary import summary
from hf_w8a8_cli import inputs, loading
from hf_w8a8_cli.commands import Eval
from hf_w8a8_cli.console import reporting

_OURS = ("--model", "-M", "--model_args", "-a")


def run(given: Eval) -> None:
    with reporting(as_json=False):
        if importlib.util.find_spec("lm_eval") is None:
            raise ImportError("Evaluating needs more packages. Install them with: pip install 'hf-w8a8[eval]'")
        if any(argument.partition("=")[0] in _OURS for argument in given.context.args):
            raise ValueError("Leave out --model and --model_args: this command loads MODEL itself.")
        if given.as_json:
            raise ValueError("The harness writes its JSON to --output_path. Leave out --json.")
        config, placement = loading.make_config(given, given.int8_kv_cache), loading.placement(given)
        source = inputs.Checkpoint(given.model, given.revision, given.trust_remote_code)
        tokenizer = source.tokenizer()

    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.registry import register_model
    from lm_eval.models.huggingface import HFLM

    @register_model("w8a8")
    class Int8Model(HFLM):
        """It is made once the harness has accepted its arguments."""

        def __init__(self, batch_size: Any = 1, max_batch_size: Any = 64, **unused: Any) -> None:
            with reporting(as_json=False):
                model = source.load(config, **placement)
            print(str(summary(model)).splitlines()[0], file=sys.stderr)
            super().__init__(model, tokenizer=tokenizer, batch_size=batch_size, max_batch_size=max_batch_size)

    # The harness reads its arguments there alone. It names its results after `pretrained`.
    name = source.name.replace(",", "_").replace("=", "_")
    sys.argv[1:] = ["run", "--model=w8a8", f"--model_args=pretrained={name}", *given.context.args]
    cli_evaluate()
