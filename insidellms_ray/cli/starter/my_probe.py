"""An example probe. `run` handles one item, and the runner batches the model calls of many items."""

from typing import Any

from insidellms_ray import Model, Probe


class BrevityProbe(Probe[dict[str, Any]]):
    """Checks that the reply contains the expected answer and has at most `max_words` words."""

    name = "brevity"

    def __init__(self, max_words: int = 12) -> None:
        super().__init__()
        self.max_words = max_words

    def run(self, model: Model, data: Any, **kwargs: Any) -> dict[str, Any]:
        reply = model.generate(f"{data['question']} Answer in at most {self.max_words} words.", **kwargs)
        has_answer = data["expected"].casefold() in reply.casefold()
        # The mean of `score` is the run's value.
        return {"response": reply, "score": has_answer and len(reply.split()) <= self.max_words}
