"""A methods paragraph that says what was done, and nothing that the report does not record."""

from collections.abc import Callable, Iterator, Sequence

from jbench.reporting import cautions, wording
from jbench.reporting.findings import ArmRecord, Details, Findings, Row
from jbench.reporting.wording import count, listed
from jbench.stats.verdicts import DRAWS, EXACT_PAIRS

_PRECISIONS = {
    "tensorfloat32": " Matmuls were in TF32 where the device had it.",
    "bfloat16": " It used bfloat16 mixed precision, with float32 weights.",
}


def methods(findings: Findings) -> str:
    rows = findings.rows
    first = rows[0].details
    if first.bench_version == 1:
        unknown = "The scores come from a version 1 report, which does not record its protocol in full."
        return f"{_opening(rows)}. {unknown} {_test(rows)}"
    versions = first.reproduce.versions
    on_jax = f" on JAX {versions['jax']}" if "jax" in versions else ""
    sentences = [f"{_opening(rows)}, using jbench {versions.get('jbench', '')}{on_jax}."]
    if not first.tuner:
        sentences += ["The runs were made before, by other code, and we analysed their scores.", *first.data_notes]
        sentences.append("Those scores do not show whether the arms were tuned alike.")
    else:
        sentences += [*_where(rows, _pairing), *_budgets(rows), *_conditions(rows), *_searches(rows)]
        sentences += [*_where(rows, _protocol), *_where(rows, lambda row: wording.scoring(row.details))]
    sentences += [_looks(first), _test(rows), *_pooling(findings), _speedup(rows), _parts(rows), _diverged(rows)]
    sentences += _where(rows, lambda row: wording.POPULATIONS[row.details.population])
    if findings.serious_warnings:
        weight = "cannot be trusted" if findings.voiding_warnings else "is in doubt"
        sentences += [f"The verdict {weight}, for these reasons.", *findings.serious_warnings]
    return " ".join(filter(None, sentences))


def _where(rows: Sequence[Row], sentence_of: Callable[[Row], str]) -> Iterator[str]:
    """Each different sentence once, with the tracks or conditions that it is true of unless that is all of them."""
    places: dict[str, list[Row]] = {}
    for row in rows:
        places.setdefault(sentence_of(row), []).append(row)
    for sentence, own in places.items():
        if sentence and len(own) < len(rows):
            yield f"For {cautions.naming(own, rows, most=None)}, {sentence[0].lower()}{sentence[1:]}"
        elif sentence:
            yield sentence


def _opening(rows: Sequence[Row]) -> str:
    ideas = list(dict.fromkeys(row.details.idea_name for row in rows))
    baselines = list(dict.fromkeys(row.details.baseline.description or row.details.baseline.name for row in rows))
    tracks = list(dict.fromkeys(row.result.track for row in rows))
    named = "" if rows[0].details.bench_version == 1 else f" ({listed(baselines)})"
    sizes = sorted({arm.scores.n for row in rows for arm in (row.details.baseline, row.details.idea)})
    size = str(sizes[0]) if len(sizes) == 1 else f"{sizes[0]} to {sizes[-1]}"
    seeds = "paired seeds" if rows[0].details.comparison.paired else "unpaired runs an arm"
    return f"We compared {listed(ideas)} with a baseline{named} on {listed(tracks)} over {size} {seeds}"


def _pairing(row: Row) -> str:
    details = row.details
    if details.same_initial_weights is None:
        return "Both arms were given the same seeds."
    return f"Both arms had a seed's data{', initial weights' if details.same_initial_weights else ''} and batch order."


def _budgets(rows: Sequence[Row]) -> Iterator[str]:
    """Conditions that differ only in their budget share a sentence."""

    def task(row: Row) -> str:
        return repr((row.result.track, {**row.result.at, "budget": None}))

    lengths: dict[str, list[str]] = {}
    for row in rows:
        steps, epochs = row.details.budget.steps, row.details.budget.epochs
        lengths.setdefault(task(row), []).append(
            count(steps or 0, "step") if epochs is None else count(epochs, "epoch")
        )
    return _where(rows, lambda row: _budget(row.details, " or ".join(dict.fromkeys(lengths[task(row)]))))


def _budget(details: Details, length: str) -> str:
    budget = details.budget
    if budget.steps is None:
        both = wording.score("validation and test", details.metric)
        return f"Each run reported its own {details.metric if details.one_score else both}."
    data = "batches drawn anew at each step" if budget.n_train is None else f"{budget.n_train:,} examples"
    return (
        f"Each run trained for {length} at batch size {budget.batch} on {data}, with {budget.n_validation:,} "
        f"examples for validation, and was scored by {details.metric} on {budget.n_test:,}."
        + _PRECISIONS.get(details.reproduce.precision or "", "")
    )


def _conditions(rows: Sequence[Row]) -> Iterator[str]:
    for name in rows[0].result.at:
        values = list(dict.fromkeys(wording.number(row.result.at[name]) for row in rows))
        what = f"{listed(values)} times each track's budget" if name == "budget" else f"{name} = {listed(values)}"
        yield f"The comparison was made at {what}, and every arm was tuned anew each time."


def _searches(rows: Sequence[Row]) -> Iterator[str]:
    arms: dict[str, list[ArmRecord]] = {}
    for _, details in rows:
        arms.setdefault("the baseline", []).append(details.baseline)
        arms.setdefault(details.idea_name, []).append(details.idea)
    for name, records in arms.items():
        axes = list(dict.fromkeys(axis for record in records for axis in record.space))
        trials = sorted({record.trials or 0 for record in records})
        each = count(trials[0], "run") if len(trials) == 1 else f"{trials[0]} to {trials[-1]} runs"
        inherited = listed(sorted({part for record in records for part in record.inherits}))
        took = f" It took the baseline's {inherited}." if inherited else ""
        settings = "; ".join(_axis(axis, [record for record in records if axis in record.space]) for axis in axes)
        yield f"For {name} we tried {settings or 'one setting'}, with {each} a seed.{took}"
        yield from dict.fromkeys(note for record in records for note in record.notes) if len(rows) == 1 else ()
    if len(rows) > 1 and any(row.details.baseline.notes for row in rows):
        yield "The report says, for each row, what else was searched before the experiment."


def _axis(name: str, records: Sequence[ArmRecord]) -> str:
    """The values that were tried, which may lie far outside the range that was declared."""
    tried: list[float] = []
    choices: list[object] = []
    for record in records:
        if name not in record.ranges:
            choices += [value for value in record.space[name] if value not in choices]
        else:  # Version 2 did not record the ends, but has the pilot's settings and the seeds' choices.
            settings = [*(each.cfg for each in record.sweep), *record.per_seed_cfg]
            tried += record.searched.get(name) or [setting[name] for setting in settings]
    if tried:
        return f"{name} from {min(tried):.2g} to {max(tried):.2g}"
    varies = any(record.space[name] != records[0].space[name] for record in records)
    return f"{name} at {listed([wording.axis([value]) for value in choices])}{' (by condition)' if varies else ''}"


def _protocol(row: Row) -> str:
    details = row.details
    if details.bench_version == 2:
        from jbench.legacy.reports import method_of_version_2

        if older := method_of_version_2(details):
            return older
    return details.tuner.describe(lists_in_both=bool(details.shared_lists)) if details.tuner else ""


def _looks(details: Details) -> str:
    if details.reproduce.seeds_asked != "auto":
        return ""
    looks = listed([f"{look.seeds} seeds (threshold {look.alpha:g})" for look in details.looks])
    return f"Seeds were added by a fixed rule that keeps the overall error under 0.05, with looks at {looks}."


def _test(rows: Sequence[Row]) -> str:
    result = rows[0].details.comparison
    inverted = f"inverted that test for the {wording.level(result.alpha)} interval"
    if not result.paired:
        return (
            "The runs share no seeds, so we tested the difference of means with a two-sided, studentised "
            f"permutation test at {result.alpha:g}, and {inverted}."
        )
    exact = {row.details.n_seeds <= EXACT_PAIRS for row in rows}
    how = "over all flips" if exact == {True} else f"from {DRAWS:,} random flips"
    if len(exact) > 1:
        how = f"over all flips up to {EXACT_PAIRS} seeds and else {how}"
    return (
        f"We tested the mean paired difference with a two-sided sign-flip test at {result.alpha:g}, computed {how}, "
        f"and {inverted}."
    )


def _pooling(findings: Findings) -> Iterator[str]:
    rows = findings.rows
    if len({row.result.condition for row in rows}) > 1:
        yield (
            "For the overall result, each seed's differences were averaged over the conditions as a share of both "
            "arms' mean score, those more than twice as noisy as the median counting less."
        )
    if len(rows) > 1:
        yield (
            "The overall p-values and the marks on single conditions are corrected by step-down max-T (Westfall and "
            "Young), with sign flips that all ideas and conditions share. The intervals are not corrected."
        )
    if any(each.across_tracks for each in findings.overall):
        yield "The claim about other tracks takes each track's mean gain as one observation."
    if left_out := list(dict.fromkeys(row.result.condition for row in rows if row.details.invalid)):
        yield f"We left out {listed(left_out)}, where the baseline was no better than a constant predictor."


def _speedup(rows: Sequence[Row]) -> str:
    multiples = sorted({budget.multiple for row in rows for budget in row.details.baseline_budgets})
    if not multiples:
        return ""
    return (
        "A speed-up is the budget at which the baseline reaches the idea's score, over the idea's budget. It is "
        f"interpolated between complete, separately tuned baseline runs at {multiples[0]:g} to {multiples[-1]:g} times "
        "that budget, and its interval includes the error of interpolating."
    )


def _parts(rows: Sequence[Row]) -> str:
    if not (names := list(dict.fromkeys(part.part for row in rows for part in row.details.parts))):
        return ""
    return (
        f"In an ablation we switched off {listed(names)}, one at a time, tuned each such arm again, and tested the "
        "whole idea against it, with p-values corrected for all parts by step-down max-T."
    )


def _diverged(rows: Sequence[Row]) -> str:
    baseline = sum({row.result.condition: row.details.baseline.diverged for row in rows}.values())
    ideas = sum(row.details.idea.diverged for row in rows)
    if not baseline and not ideas:
        return "No seed diverged or failed."
    has_constant = any(row.details.constant.mean is not None for row in rows)
    worst = "the worst score of both arms"
    return (
        f"Of the seeds, {baseline} diverged or failed for the baseline and {ideas} for the "
        f"{'idea' if len({row.result.idea for row in rows}) == 1 else 'ideas'}. They were kept, with "
        f"{f'the worse of the score of a constant predictor and {worst}' if has_constant else worst}."
    )
