"""POST /v1/feedback: its body, and the row that it adds to the request log."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import ConfigDict, Field

from router_core.data.chats import read_turn
from router_core.serving.api_errors import blaming, invalid
from router_core.serving.question import Body, Json
from router_core.serving.request_log import WHOLE, can_be_learned


class Feedback(Body):
    model_config = ConfigDict(extra="forbid")

    id: str = Field(max_length=256, pattern=r"^[\w-]+$")
    choice: int = Field(default=0, ge=0)
    verdict: Literal["good", "bad"] | None = None
    correction: str | Json | None = None
    """The right reply, as a text or as an assistant's message."""

    def check(self) -> None:
        if self.correction is None and self.verdict is None:
            raise invalid("verdict", "Give a verdict or a correction.")
        if self.correction is not None and self.verdict == "good":
            raise invalid("verdict", "A reply with a correction cannot be good.")

    def row(self, logged: Json) -> Json:
        """The reply's whole row once more, so that a filter of the log's lines cannot part the two."""
        about = {"feedback": self.verdict, "time": datetime.now(UTC).isoformat(timespec="milliseconds")}
        row = logged | {"keep": self.verdict == "good"}
        if self.correction is not None:
            given = {"content": self.correction} if isinstance(self.correction, str) else self.correction
            with blaming("correction"):
                turn = read_turn({"role": "assistant", **given})
            row, about["feedback"] = row | {"completion": [turn], "keep": True}, "correction"
            if turn["role"] != "assistant" or not can_be_learned(row):
                raise invalid(
                    "correction", "It must be an assistant's reply to a chat that `train` can read."
                )
        elif row["keep"] and not (logged["metadata"]["finish_reason"] in WHOLE and can_be_learned(row)):
            raise invalid(
                "verdict", "That reply is empty or unfinished, so it cannot be learned. Correct it."
            )
        return row | {"metadata": logged["metadata"] | about}
