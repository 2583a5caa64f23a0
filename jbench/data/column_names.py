"""What the name of a column in a table of runs gives away: a seed, a step, a setting, or a score's direction."""

import re

from jbench.data.notation import fold

# MLflow, Optuna, W&B and Ray put these before the user's own name.
_PREFIX = re.compile(r"^(params|metrics|tags(\.mlflow)?|config|summary|user_attrs|hparams)[._/]", re.IGNORECASE)
_PARAMETER = re.compile(r"^(params|config|hparams)[._/]", re.IGNORECASE)
_WEAK_SEEDS = ("fold", "split", "run", "run id", "trial", "repeat", "repetition", "rep", "replicate")
_STEPS = r"(.* )?(time ?)?(steps?|epochs?|iters?|iterations?|episodes?|frames?|tokens|checkpoint|ckpt)|t|it|round|batch"
_SETTINGS = (
    r"(.* )?(lr|learning rate|wd|weight decay|batch size|bs|momentum|dropout|beta ?\d?|b[12]|eps|epsilon|warm ?up"
    r"|width|depth|hidden( size| dim)?|layers|lambda|alpha|gamma|temperature|setting|config)"
)
_LENGTHS = (
    r"((max|num|n|total|train|training|trainer|global|last|final|input|args|optim|cfg|env|agent) )*"
    r"((time ?)?steps?|epochs?|iters?|iterations?|episodes?|frames?|tokens|updates|budget)"
    r"( (total|seen|trained|sampled|lifetime))*"
)
_HIGHER = (
    r"acc(uracy|uracies|s)?|top ?\d+|au[cp]r?c?|auroc|roc|f ?\d|m? ?ap( ?\d+)?|precision|recall|rewards?|returns?|bleu"
    r"|rouge ?\w?|meteor|cider|m? ?io ?u|psnr|ssim|r ?2|dice|jaccard|success(es)?|wins?|ndcg|mrr|hits?|em|exact match"
    r"|pass|mcc|kappa|spearman|pearson|corr(elation)?|elbo|likelihood|sensitivity|specificity|throughput|elo"
)
_LOWER = (
    r"loss(es)?|err(or|ors)?|r?mse|mae|mape|nll|ppl|perplexity|[wc]er|fid|bp[cbd]|regret|cost|ece|brier|lpips"
    r"|(cross )?entropy|deviance|latency"
)
_NEGATED = "neg(atives?)?"
_TASKS = (
    r"((data|eval|test) )?(data ?set|data|task|track|table|env(ironment)?|game|benchmark|problem|corpus)"
    r"( (config|name|id))*"
)
_ABOUT_SCORES = r"std(d?ev|err)?|sd|se|sem|var(iance)?|ci|diff(erence)?|delta|ratio|(run|wall)? ?time|seconds|duration"


def bare(column: str) -> str:
    """The user's own name for a column, folded."""
    return fold(_PREFIX.sub("", column))


def is_seed(column: str) -> bool:
    return _has(column, "seeds?") or bare(column) == "random state"


def may_be_seed(column: str) -> bool:
    """A name such as `fold` or `run`, which counts repeats in most tables, and settings in some."""
    return bare(column) in _WEAK_SEEDS


def is_step(column: str) -> bool:
    return bool(re.fullmatch(_STEPS, _words(column)))


def kind(column: str) -> str:
    """A "task", the "length" of training (unlike `warmup_steps`), another "setting" or step, or nothing."""
    if re.fullmatch(_TASKS, _words(column)):
        return "task"
    if re.fullmatch(_LENGTHS, _words(column)):
        return "length"
    return "setting" if is_knob(column) else ""


def is_knob(column: str) -> bool:
    return is_setting(column) or is_step(column)


def is_setting(column: str) -> bool:
    return bool(_PARAMETER.match(column) or re.fullmatch(_SETTINGS, _words(column))) and not is_seed(column)


def is_about_scores(column: str) -> bool:
    """A column that stands beside the arms' own, such as their spread, their difference or their time."""
    return _has(column, _ABOUT_SCORES)


def lower_is_better(column: str) -> bool | None:
    """The direction that a score's name implies, if any. "top1 error" is an error, and "neg" turns a name round."""
    negated = _has(column, _NEGATED)
    if _has(column, _LOWER):
        return not negated or _has(column, "false")
    if _has(column, _HIGHER):
        return negated
    return True if negated else None


def _has(column: str, pattern: str) -> bool:
    return bool(re.search(rf"(?<![a-z])({pattern})(?![a-z])", _words(column)))


def _words(column: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _PREFIX.sub("", column))
    return fold(re.sub(r"[\W_]+", " ", spaced))
