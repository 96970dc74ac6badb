import io

import httpx2
import pytest
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.utils import enable_progress_bars, hf_raise_for_status

from ring_jax.files import downloads


def test_a_bar_is_drawn_only_after_a_wait(monkeypatch):
    def drawn():
        with downloads._LateBar(total=2, file=(screen := io.StringIO())) as bar:
            bar.update(2)
            bar.set_description("Complete")
        return screen.getvalue()

    enable_progress_bars()  # A command that ran in this process has turned them off.
    monkeypatch.setattr(downloads, "_QUIET_SECONDS", 600)
    assert drawn() == ""
    monkeypatch.setattr(downloads, "_QUIET_SECONDS", 0)
    assert "Complete" in drawn()


def test_the_cause_of_a_refusal_by_the_hub_is_shown():
    response = httpx2.Response(
        403,
        headers={"X-Error-Code": "GatedRepo", "X-Request-Id": "1", "X-Error-Message": "Ask for access on its page."},
        request=httpx2.Request("GET", "https://hub.example/a/b/resolve/main/config.json"),
    )
    with pytest.raises(GatedRepoError) as raised:
        hf_raise_for_status(response)
    assert "gated repo" in downloads.cause_of(raised.value) and "Ask for access" in downloads.cause_of(raised.value)
