import io

from huggingface_hub.utils import enable_progress_bars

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
