"""The health check's question against a real server."""

import edgespec
from edgespec.decoding.speculators import MOST_REMEMBERED_CALLERS
from edgespec.drafters import stored
from edgespec.service.health_check import _QUESTION
from tests.support.server import Server


def test_it_displaces_no_callers_lessons(bundle, tmp_path):
    with Server(tmp_path, bundle, "--keep-learning") as server:
        for user in range(MOST_REMEMBERED_CALLERS):
            server.chat(user=str(user))
        assert server.http.post("/v1/completions", json=_QUESTION).is_success
        server.process.terminate()
        server.process.wait()
    (path,) = tmp_path.rglob("learning-*.npz")
    with edgespec.load(bundle, record=False) as model:
        saved = stored.read_learning(path, model.tokenizer.fingerprint, model.vocab_size)
    prompts = {transcript.tokens[0] for own in saved.values() for transcript in own}
    # The question is raw, so it would not start as the chats do.
    assert (len(saved), len(prompts)) == (MOST_REMEMBERED_CALLERS, 1)
