"""The releases of transformers that the tests have passed on. On any other, each fast path must first pass a trial."""

import functools

import transformers
from packaging.version import Version

from hf_w8a8.compat import private

OLDEST, NEWEST = Version("5.17.0"), Version("5.27.1")


@functools.cache
def is_tested() -> bool:
    """A development build, or one that lacks a name that we know, is not the release that its number says."""
    version = Version(transformers.__version__)
    return OLDEST <= version <= NEWEST and not (version.is_prerelease or version.local or private.ABSENT)


def on_this_release(finding: str) -> str:
    return f"on transformers {transformers.__version__}, which is untested, {finding}"
