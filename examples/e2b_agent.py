"""A smolagents agent whose code runs on Berth, through that framework's own E2B executor.

    pip install 'smolagents[e2b]'
    berth up                                # in another terminal
    eval "$(berth e2b env)"
    python examples/e2b_agent.py

Here the model follows a script. Put any of smolagents' real ones in its place.
"""

import os
import sys

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from smolagents import ChatMessage, CodeAgent, MessageRole, Model

STEPS = [
    "import csv\nrows = list(csv.DictReader(open('sales.csv')))\nprint(rows[0])",
    "best = max(rows, key=lambda row: int(row['amount']))",  # A mistake, whose error the model is shown.
    "best = max(rows, key=lambda row: int(row['total']))\n"
    "final_answer(f\"{best['city']} sold the most: {best['total']}.\")",
]


class ScriptedModel(Model):
    def __init__(self, steps: list[str]) -> None:
        super().__init__(model_id="scripted")
        self._steps = iter(steps)

    def generate(self, messages: list[ChatMessage], **options: object) -> ChatMessage:
        return ChatMessage(role=MessageRole.ASSISTANT, content=f"<code>\n{next(self._steps)}\n</code>")


def main() -> None:
    if "E2B_API_URL" not in os.environ:
        sys.exit('Run `eval "$(berth e2b env)"` first, or this would call E2B\'s own service.')
    with CodeAgent(tools=[], model=ScriptedModel(STEPS), executor_type="e2b", max_steps=len(STEPS)) as agent:
        agent.python_executor.sandbox.files.write("sales.csv", "city,total\nOslo,3\nTurku,9\nRiga,4\n")
        answer = agent.run("Which city in sales.csv sold the most?")
    print(answer)


if __name__ == "__main__":
    main()
