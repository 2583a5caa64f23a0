"""How a command checked the stored runs that it found, in sentences."""

from collections.abc import Sequence

from jbench.execution.evaluator import Evaluator
from jbench.reporting import wording


def in_words(evaluators: Sequence[Evaluator]) -> str:
    rechecks = [each for evaluator in evaluators for each in evaluator.rechecks]
    if not rechecks:
        return ""

    def whose(finding: str) -> str:
        return wording.listed(sorted({each.arm.name for each in rechecks if each.arm and each.finding == finding}), 2)

    runs = wording.count(sum(evaluator.checked for evaluator in evaluators), "more run")
    sentences = [f"To check the stored runs, one of each arm was trained again, in {runs}."]
    if names := whose("same"):
        sentences.append(f"It gave the very same scores for {names}.")
    if names := whose("close"):
        unseen = max(each.unseen for each in rechecks)
        sentences.append(f"It came within the noise for {names}, where a change below {unseen:.2g} would not show.")
    if names := whose("changed"):
        sentences.append(
            f"It differed for {names}, so those runs were not reused: the data, the environment or a package changed."
        )
    return " ".join(sentences)
