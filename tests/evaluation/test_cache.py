import pytest

from ring_jax.endpoint.cache import cached
from ring_jax.errors import RingError


class Shouter:
    """Answers in capitals, fails on "fail", and is interrupted on "stop"."""

    def __init__(self):
        self.asked = []

    def __call__(self, prompts):
        if "stop" in prompts:
            raise KeyboardInterrupt
        self.asked += prompts
        return [None if prompt == "fail" else prompt.upper() for prompt in prompts]


def test_only_new_and_failed_prompts_are_asked(tmp_path):
    model = Shouter()
    assert cached(model, tmp_path, "m")(["a", "fail", "a", "", "北\n京"]) == ["A", None, "A", "", "北\n京"]
    assert cached(model, tmp_path, "m")(["北\n京", "b", "fail", "", "a"]) == ["北\n京", "B", None, "", "A"]
    assert model.asked == ["a", "fail", "", "北\n京", "b", "fail"]


def test_models_do_not_share_replies(tmp_path):
    cached(Shouter(), tmp_path, "one")(["a"])
    assert cached(lambda prompts: ["other"], tmp_path, "two")(["a"]) == ["other"]


def test_a_stopped_job_keeps_its_finished_batches(tmp_path):
    model = Shouter()
    with pytest.raises(KeyboardInterrupt):
        cached(model, tmp_path, "m", save_every=2)(["a", "b", "c", "stop"])
    assert cached(model, tmp_path, "m")(["a", "b", "c"]) == ["A", "B", "C"]
    assert model.asked == ["a", "b", "c"]


def test_a_file_cut_at_any_byte_loses_only_its_unfinished_lines(tmp_path):
    cached(Shouter(), tmp_path, "m")(["one", "two"])
    (file,) = tmp_path.glob("*/*")
    whole = file.read_bytes()
    for length in range(len(whole)):
        file.write_bytes(whole[:length])
        replies = cached(lambda prompts: [None] * len(prompts), tmp_path, "m")(["one", "two"])
        finished = whole[:length].count(b"}")
        assert replies == ["ONE", "TWO"][:finished] + [None] * (2 - finished)


def test_an_unusable_folder_is_refused_before_any_call(tmp_path):
    (tmp_path / "file").touch()
    model = Shouter()
    with pytest.raises(RingError, match="writable folder"):
        cached(model, tmp_path / "file", "m")(["a"])
    assert not model.asked
