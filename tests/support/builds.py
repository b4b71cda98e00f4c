"""The build cache, as tests of the GPU backends look at it."""

import shutil

import edgespec
from edgespec.backends.cache import builds_folder, open_backend
from edgespec.backends.check import CHECK_CONTEXT
from edgespec.backends.cuda.build import CudaBuilder
from edgespec.bundle.reader import Bundle
from tests.support import sharing


def answer(bundle, **options):
    with edgespec.load(bundle, drafter="none", context=200, **options) as model:
        result = model.generate("Hello", max_tokens=4, temperature=0)
    return result.backend, result.token_ids


def cached_files():
    return {path: path.read_bytes() for path in builds_folder().rglob("*") if path.is_file()}


def copy_cuda_build(bundle, shared):
    def build(cache):
        open_backend(CudaBuilder(1), Bundle(bundle, cache=cache), context=CHECK_CONTEXT).close()

    cache = sharing.made_once(shared / f"cuda-{Bundle(bundle).id}", build)
    shutil.copytree(builds_folder(cache=cache), builds_folder(), dirs_exist_ok=True)
