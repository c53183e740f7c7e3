"""Real image models against float32 on the CPU: python -m benchmarks.accuracy_vision. Needs scikit-image."""

from statistics import mean

from benchmarks import quality, vision_quality
from benchmarks.common import header, row, start

if __name__ == "__main__":
    start("cpu")
    cosine, classes, expected = vision_quality.classify()
    print(f"{quality.VIT}: mean cosine {cosine:.5f}, classes {classes}, in float32 {expected}")

    for title, options in (("all of it", {}), ("the language model alone", {"modules_to_not_convert": "vision_model"})):
        results = list(vision_quality.describe(quality.pictures(), tokens=40, **options))
        header(f"{quality.SMOLVLM}, {title} in INT8", "tower's cosine", "KL (1e-3 nats)", "same top token", "answers")
        for result in results:
            answers = f"{result.answer!r} / float32: {result.float_answer!r}"
            row(f"{result.cosine:.5f}", result.divergence, f"{result.same_top_token:.1%}", answers)
        cosine, divergence, agreement = map(mean, list(zip(*results, strict=True))[:3])
        row(f"{cosine:.5f}", divergence, f"{agreement:.1%}", "mean")
