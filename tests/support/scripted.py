"""Makes any model say what a test wants, while the rest of the engine runs as it is."""

from ailia_py.engine import generation, sampling


def script(monkeypatch, tokenizer, *replies):
    """The next replies, in order. A reply is text, or a list of texts and exceptions to raise."""
    steps = []
    for reply in replies:
        for part in [reply] if isinstance(reply, str) else reply:
            steps += tokenizer.encode(part) if isinstance(part, str) else [part]
        if isinstance(steps[-1], int):
            steps.append(tokenizer.eos_id)
    remaining = iter(steps)

    def drawn(token):
        if isinstance(step := next(remaining), BaseException):
            raise step
        return step

    for module in (sampling, generation):  # on a GPU, tokens are read after they are drawn
        monkeypatch.setattr(module, "drawn", drawn)
